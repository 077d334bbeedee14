#' How well does each layer match several subjects?
#'
#' Compares each layer with each subject by RSA, and gives the mean over subjects with its interval,
#' beside the noise ceiling: the best that any model could do with data this noisy.
#'
#' @section Intervals:
#' The intervals come from resampling subjects and rows together, so they generalise to *new
#' subjects who see new stimuli* from the same populations. They do not generalise to another
#' training run of the model. Rows that share an origin, such as crops of one photo, count as
#' independent.
#'
#' Resampling both at once overstates the variance, which is corrected as in rsatoolbox's dual
#' bootstrap. The interval is that standard error times a quantile of t, whose degrees of freedom
#' are one less than the number of subjects or of rows, whichever is smaller. It is still
#' conservative, most of all near zero. [set_seed()] makes it repeatable, and it takes at most 2,000
#' rows.
#'
#' Overlapping intervals do not show that two layers are equally good, as layers rise and fall
#' together over the resamples. [layer_differences()] tests that.
#'
#' @section The ceiling:
#' The ceiling's lower end is the mean of each subject's Spearman correlation with the mean of the
#' *other* subjects' ranks. Its upper end is the same with the mean of all subjects' ranks. The true
#' model is expected to lie between the two.
#'
#' @inheritSection compare_layers Rows and units
#' @inheritParams compare_layers
#' @param x Activations, the path of a store, a named list of those or of matrices, or one matrix. A
#'   `dist` may stand for any matrix.
#' @param y A list with a matrix `[row, unit]` or a `dist` for each subject. Subjects may differ in
#'   their units. Pairs that are `NA` in a `dist`, and rows that are `NA` throughout, are left out
#'   for that subject. For repeated trials, use [rdm()] with `condition` first.
#' @param distance The distance between rows of features: `"correlation"`, `"cosine"` or
#'   `"euclidean"`.
#' @param layers Addresses or globs of the layers to take. By default, all.
#' @returns A tibble with `layer`, `similarity`, `lower` and `upper`. The attribute `subjects` has
#'   the Spearman correlations as `[layer, subject]`, and `ceiling` is `c(lower, upper)`.
#'   [autoplot()] draws it.
#' @references Nili et al. (2014). A toolbox for representational similarity analysis. *PLoS
#'   Computational Biology* 10.
#'
#'   Schütt, Kipnis, Diedrichsen and Kriegeskorte (2023). Statistical inference on representational
#'   geometries. *eLife* 12.
#' @seealso `vignette("brains")`
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' set_seed(1)
#' cars <- scale(mtcars)
#' simulated <- replicate(8, cars + rnorm(length(cars)), simplify = FALSE)
#' models <- list(engine = cars[, 2:4], gears = cars[, 9:11])
#' result <- compare_subjects(models, simulated, "euclidean")
#' result
#' layer_differences(result)
#' @export
compare_subjects <- function(x, y, distance = "correlation", bootstrap = 1000, level = 0.95,
                             layers = NULL, progress = interactive(), max_bytes = NULL) {
  ok <- is.list(y) && !is.data.frame(y) && length(y) > 0
  check_that(ok, "a list with a matrix or `dist` for each subject", y, "y", environment())
  names(y) <- ifelse(rlang::have_name(y), rlang::names2(y), seq_along(y))
  found <- call_python(
    "compare_subjects",
    x = as_representations(x), y = as_representations(y, "y"), distance = as_string(distance),
    bootstrap = as_count(bootstrap, 0), level = as_number(level), layers = as_strings(layers),
    progress = as_progress(progress), max_bytes = as_bytes(max_bytes)
  )
  new_result(
    tibble::as_tibble(lapply(found$values, nan_as_na)), "torchhooks_subjects",
    subjects = `dimnames<-`(nan_as_na(found$subjects), list(found$layers, found$subject_names)),
    ceiling = stats::setNames(nan_as_na(found$ceiling), c("lower", "upper")),
    distance = distance, rows = found$rows, level = found[["level"]],
    difference_variances = found$difference_variances,
    missing_pairs = if (found$missing_pairs > 0) found$missing_pairs
  )
}

subjects_design <- function(x) {
  level <- attr(x, "level", exact = TRUE)
  paste0(
    ncol(attr(x, "subjects", exact = TRUE)), " subjects, ", commas(attr(x, "rows")), " rows",
    if (!is.null(level)) paste0("; ", 100 * level, "% intervals over both"), missing_pairs_text(x)
  )
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_subjects <- function(x, ...) {
  ends <- attr(x, "ceiling", exact = TRUE)
  is_intact <- !is.null(ends) && is_one_result(x, "similarity", rowMeans(attr(x, "subjects")))
  c(NextMethod(), if (is_intact) {
    c(RSA = subjects_design(x), Ceiling = paste(sprintf("%.3f", ends), collapse = " to "))
  })
}

#' How much of repeated measurements could any model predict?
#'
#' Estimates, for each column, the share of the variance of the stimuli's means that is signal. That
#' is the highest R² that [probe_layers()] can be expected to reach on those means. For
#' `metric = "r"`, its square root applies.
#'
#' It is `1 - 1 / F` of a one-way analysis of variance, which is too high where the stimuli have
#' very unequal numbers of repeats; a warning then says by how much. It is not clipped, so a column
#' of pure noise can come out well below zero. It assumes that trials are independent: repeats that
#' share a run's drift make it too high.
#'
#' @param y A vector, matrix or data frame with a row for each trial. Each column may have its own
#'   missing values.
#' @param by The stimulus of each trial. By default, the row names of `y`.
#' @returns A number for each column, with its name. It is `NA` for a column that is constant or has
#'   no repeats.
#' @seealso `vignette("brains")`. [compare_subjects()] has a ceiling of its own.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' noise_ceiling(ChickWeight["weight"], by = ChickWeight$Chick)
#' @export
noise_ceiling <- function(y, by = NULL) {
  ok <- length(y) > 0 && (is.numeric(y) || is.data.frame(y))
  check_that(ok, "a numeric vector, matrix or data frame", y, "y", environment())
  found <- call_python("noise_ceiling", y = as_variable(y), by = as_row_labels(by))
  stats::setNames(nan_as_na(as.vector(found)), colnames(y))
}
