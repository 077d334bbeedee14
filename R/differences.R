#' Do two layers differ?
#'
#' Tests each pair of layers on the same resamples, so that what they share cancels. That has far
#' more power than comparing their intervals. Layers of different models are tested alike, if the
#' models came in one nested list.
#'
#' | `result` | What is resampled |
#' |---|---|
#' | [compare_subjects()] | subjects and rows, as for its intervals |
#' | [compare_layers()] with a `bootstrap` | rows; the layers of `x` are paired within each of `y` |
#' | [probe_layers()] with `keep = TRUE` | the held-out rows, or their groups |
#'
#' `p` is two-sided. It comes from the difference over its bootstrap standard error, in a t
#' distribution whose degrees of freedom are one less than the number of resampled subjects, rows or
#' groups, whichever is smallest. A p-value from counting resamples could never be small enough to
#' survive the correction for multiple tests.
#'
#' Resampling held-out rows misses how probes would vary with another training set. By itself it
#' finds differences up to three times too often, where rows are few or features many. So for probes
#' the bootstrap variance is multiplied by 1 + tested rows / training rows (Nadeau and Bengio 2003),
#' which is 2.25 for five folds. With many rows and few features, that is conservative.
#'
#' @param result One of the results above. To test fewer pairs, take some rows of its table first.
#' @param bootstrap For probes, the number of resamples. [set_seed()] makes them repeatable.
#' @param level The intervals' confidence level. By default that of `result`, or else 0.95.
#' @inheritParams extract_activations
#' @returns A tibble with `first`, `second`, `difference` (the first less the second), `lower`,
#'   `upper`, `p` and `p_adjusted`. `p_adjusted` has Holm's correction over all pairs in the table;
#'   the intervals are not corrected. For `compare_layers()` the table also has `y`. [autoplot()]
#'   draws it.
#' @references Nadeau and Bengio (2003). Inference for the generalization error. *Machine Learning*
#'   52.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' set_seed(1)
#' probes <- probe_layers(list(sepals = iris[1:2], petals = iris[3:4]), iris$Species, keep = TRUE)
#' layer_differences(probes)
#' @export
layer_differences <- function(result, bootstrap = 1000, level = NULL, progress = interactive()) {
  classes <- c("torchhooks_subjects", "torchhooks_similarity", "torchhooks_probes")
  wanted <- "the result of `compare_subjects()`, `compare_layers()` or `probe_layers()`"
  check_class(result, classes, wanted)
  parts <- if (is.matrix(result)) similarity_parts(result) else table_parts(result)
  found <- call_python(
    "layer_differences", !!!parts,
    bootstrap = as_count(bootstrap, 20), level = if (!is.null(level)) as_number(level),
    progress = as_progress(progress)
  )
  columns <- lapply(found$values, nan_as_na)
  new_result(
    tibble::as_tibble(columns[names(columns) != "y" | is.matrix(result)]), "torchhooks_differences",
    level = found$level, degrees_of_freedom = found$degrees_of_freedom
  )
}

bootstrap_labels <- function(result, call) {
  labels <- attributes(result)[c("difference_variances", "level", "rows")]
  if (is.null(labels[["difference_variances"]])) {
    message <- "`result` has no resamples. Make it with a `bootstrap`, and do not transpose it."
    abort_torchhooks("argument", message, call = call)
  }
  labels
}

similarity_parts <- function(result, call = rlang::caller_env()) {
  layers <- list(x_layers = as.list(rownames(result)), y_layers = as.list(colnames(result)))
  values <- unname(result[, , drop = FALSE])
  list(kind = "similarity", values = values, labels = c(bootstrap_labels(result, call), layers))
}

table_parts <- function(result, call = rlang::caller_env()) {
  lines <- function(columns) {
    check_that(all(columns %in% names(result)), "a whole table", result, "result", call)
    .mapply(list, unname(as.list(result[columns])), NULL)
  }
  if (inherits(result, "torchhooks_subjects")) {
    subjects <- attr(result, "subjects", exact = TRUE)
    check_one_result(result, "similarity", rowMeans(subjects), call)
    labels <- list(subjects = subjects, layers = as.list(rownames(subjects)))
    labels <- c(labels, bootstrap_labels(result, call))
    values <- lines(c("layer", "similarity", "lower", "upper"))
    return(list(kind = "subjects", values = values, labels = labels))
  }
  kept <- kept_in(result, call)
  fold <- attr(result, "fold", exact = TRUE)
  labels <- list(
    fits = lapply(kept$fits[result$layer], fit_for_python), observed = kept$observed,
    fold = as.list(replace(fold, is.na(fold), -1L)), cases = attr(result, "cases", exact = TRUE),
    groups = if (!is.null(kept$groups)) as.list(kept$groups)
  )
  values <- lines(c("layer", "metric", "score", "se", "control"))
  list(kind = "probes", values = values, labels = labels)
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_differences <- function(x, ...) {
  level <- attr(x, "level", exact = TRUE)
  freedom <- paste(commas(attr(x, "degrees_of_freedom") %||% NA), "degrees of freedom")
  tests <- paste0("paired bootstrap, ", freedom, "; ", 100 * level, "% intervals")
  c(NextMethod(), if (!is.null(level)) c(Tests = tests))
}
