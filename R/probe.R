#' Where can a property be read off?
#'
#' Fits a linear model from each layer to `outcome`, and scores it on rows that it has not seen.
#' With a matrix of voxels or electrodes as the outcome, that is an encoding model.
#'
#' | `outcome` | Model | `metric` | Chance |
#' |---|---|---|---|
#' | a factor or strings | logistic, with balanced classes | balanced accuracy | 1 / classes |
#' | numbers | ridge | R², or r | 0 or a little less |
#' | a matrix or data frame of numbers | ridge, a penalty for each column | their mean | likewise |
#'
#' @section Method:
#' The rows are split at random into `folds`, by class where there are classes, and every layer gets
#' the same folds. [set_seed()] makes them repeatable. Within each training set, the features are
#' standardised and the L2 penalty is chosen by three inner folds, which respect `groups` too. That
#' choice is based on squared error or log loss, whatever the `metric`.
#'
#' A unit that is nearly dead in training could be millions of standard deviations out in a held-out
#' row. None of `n` training values can lie more than `sqrt(n)` standard deviations from the mean.
#' So a held-out value is set to that bound if it lies over 300 times as far out, or over 10 times
#' as far in a unit that is mostly constant.
#'
#' `score` is computed from all held-out predictions together, so a fold that lacks a class does not
#' bias it. Without any signal, r is then below zero, by about `sqrt(folds / rows)`; `control` shows
#' how far. `se` is the jackknife standard error over the folds, or over 20 consecutive parts of a
#' single test set. As in all cross-validation, it misses some variance, since the training sets
#' overlap.
#'
#' Without `groups`, rows of `x` that are equal in every layer share a fold, with a warning. That is
#' done where they are over a tenth of the rows, a layer has 32 features or more, and each fold gets
#' four distinct rows.
#'
#' @section Trials and missing values:
#' A numeric `outcome` may have several trials of a row of `x`. Name each trial after its row, as in
#' `setNames(trials$rt, trials$item)` or by a matrix's row names. They are averaged before fitting
#' and scoring, so that the score is on the scale of [noise_ceiling()]. `groups`, `folds` and
#' `covariates` then have a value for each row of `x`, in its order, or for each trial. Covariates
#' are averaged over the same trials as the outcome, and `groups` and `folds` must agree among a
#' row's trials. To name words as rows, name them in [as_words()].
#'
#' Each column may have its own missing rows, and gets the result that it would get alone in those
#' folds. Time grows with the number of different patterns of missing rows.
#'
#' @section Covariates:
#' Covariates join the features in every model, without a penalty, and are fitted within each
#' training set. `baseline` is the score of the covariates alone, and `gain` is what the layer adds
#' to that. With `metric = "r"`, the gain is too high where the covariates predict little, as their
#' score has the larger bias.
#'
#' @section Permutations:
#' `control` is the score of the whole procedure on a permuted outcome. One permutation shuffles all
#' rows, and shows the chance level. Several permutations give their mean score, and a p-value:
#' `(1 + b) / (1 + m)`, where `b` of the `m` permutations score at least as high as the real
#' outcome. With several permutations, whole groups swap their outcomes if those are constant within
#' groups, and otherwise rows move within their groups.
#'
#' With covariates, `p` is that of the gain. A numeric outcome keeps the part that the covariates
#' explain, and the rest is permuted (Freedman and Lane 1983). Class labels are permuted together
#' with their covariates, except when whole groups are swapped and the covariates vary within them.
#' So `control` is near `baseline`, rather than at chance.
#'
#' Permutations of a numeric outcome are cheap. For classes, each permutation takes as long as the
#' probe.
#'
#' @section Tokens and words:
#' For a layer of `[row, token, feature]`, give an outcome for each row of [token_table()], or for
#' each word, whose tokens are then averaged. For `pool = "word_mean"`, give one for each word. Use
#' one long vector or matrix, or a list with a vector for each text. By default a text's tokens stay
#' in one fold.
#'
#' Features by word from [as_words()] have the rows of your table, so give one of its columns. A
#' text's words then stay in one fold too, if `x` is the whole result or its store, and not one
#' layer's bare matrix.
#'
#' @inheritParams rdm
#' @param outcome What to predict, with a value for each row, trial, token or word. `NA` leaves that
#'   case out. If both the outcome and the rows of `x` have names, they are matched by name. Logical
#'   values are classes, and classes that are coded as numbers need `factor()`.
#' @param groups A value for each row, token or word, such as its speaker or item. A group stays in
#'   one fold, so that the probe cannot score by recognising it.
#' @param folds The number of folds, or the fold of each row, token or word. Cases whose fold is
#'   `NA` are only trained on, so `ifelse(is_test, 1, NA)` is a fixed test set. The inner folds
#'   respect only `groups`, so give runs or passages as both `folds` and `groups`.
#' @param covariates A vector, matrix or data frame of other predictors, such as word length.
#'   Factors and strings become indicators. Rows with `NA` are left out, with a warning.
#' @param metric `"r"` to score numbers by Pearson's correlation rather than by `"r_squared"`.
#' @param permutations The number of permuted outcomes. With 0 there is no control.
#' @param keep Whether to keep the models, for [fitted()][fitted.torchhooks_probes], `coef()`,
#'   `predict()` and [layer_differences()].
#' @returns A tibble with `layer`, `metric`, `score`, `se` and `control`. With covariates it also
#'   has `baseline` and `gain`, and with several permutations `p`. The attribute `fold` has the fold
#'   of each row, token or word. For a matrix, the attribute `columns` is a tibble with those
#'   numbers for each `layer` and `column`, whose `p` is not corrected for the number of columns.
#'   [autoplot()] draws the scores by layer, or the confusions between classes.
#' @references Freedman and Lane (1983). A nonstochastic interpretation of reported significance
#'   levels. *Journal of Business and Economic Statistics* 1.
#' @seealso [compare_layers()], `vignette("comparing")`, `vignette("brains")`
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' set_seed(1)
#' probe_layers(list(sepals = iris[1:2], petals = iris[3:4]), iris$Species)
#'
#' engine <- list(engine = mtcars[c("cyl", "disp", "hp")])
#' outcomes <- mtcars[c("mpg", "qsec")]
#' scores <- probe_layers(engine, outcomes, covariates = mtcars$wt, permutations = 99)
#' attr(scores, "columns")
#' @export
probe_layers <- function(x, outcome, groups = NULL, folds = 5, layers = NULL,
                         progress = interactive(), max_bytes = NULL, covariates = NULL,
                         metric = NULL, permutations = 1, keep = FALSE) {
  check_that(length(outcome) > 0, "classes, numbers or a matrix", outcome, "outcome", environment())
  coding <- covariate_coding(covariates)
  is_count <- is.atomic(folds) && length(folds) < 2
  found <- call_python(
    "probe_layers",
    x = as_representations(x), outcome = as_variable(outcome), groups = as_variable(groups, TRUE),
    folds = if (is_count) as_count(folds, 2) else as_row_labels(folds),
    layers = as_strings(layers), progress = as_progress(progress), max_bytes = as_bytes(max_bytes),
    covariates = as_covariates(covariates, coding), metric = as_string(metric, null = TRUE),
    permutations = as_count(permutations, 0), keep = as_flag(keep)
  )
  numbers <- c("score", "se", "control", if (!is.null(covariates)) c("baseline", "gain"))
  numbers <- c(numbers, if (permutations > 1) "p")
  table <- tibble::as_tibble(c(
    found$values[c("layer", "metric")], lapply(found$values[numbers], nan_as_na)
  ))
  new_result(
    table, "torchhooks_probes",
    by = found$by, fold = as.integer(found$fold) + 1L, classes = found$classes,
    columns = if (is.list(found$values$columns)) column_scores(found$values, outcome, numbers),
    cases = found$cases, trials = found$trials, permuted = found$permuted,
    permutations = if (permutations > 1) permutations,
    kept = if (keep) kept_models(found, outcome, coding)
  )
}

column_scores <- function(probes, outcome, numbers) {
  columns <- colnames(outcome) %||% seq_along(probes$columns[[1]])
  fields <- c(score = "columns", control = "column_controls", baseline = "column_baselines")
  scores <- lapply(c(fields, p = "column_p"), function(field) nan_as_na(unlist(probes[[field]])))
  scores$gain <- scores$score - scores$baseline
  tibble::tibble(
    layer = rep(probes$layer, each = length(columns)), column = rep(columns, length(probes$layer)),
    !!!scores[setdiff(numbers, "se")]
  )
}

probe_design <- function(x) {
  about <- attributes(x)
  fold <- stats::na.omit(about[["fold"]])
  counted <- function(count) paste0(commas(count), " ", about[["by"]], "s")
  trained <- (about[["cases"]] %||% length(fold)) - length(fold)
  toString(c(
    paste(counted(length(fold)), if (max(fold) > 1) paste("in", max(fold), "folds") else "tested"),
    if (trained > 0) paste(commas(trained), "only trained on"),
    if (!is.null(about[["trials"]])) paste("means of", commas(about[["trials"]]), "trials"),
    if (!is.null(about[["classes"]])) paste(length(about[["classes"]]), "classes"),
    if (!is.null(about[["columns"]])) {
      paste(commas(length(unique(about[["columns"]]$column))), "columns")
    }
  ))
}

permutation_design <- function(x) {
  count <- attr(x, "permutations", exact = TRUE)
  ways <- c(all = "freely", groups = "by whole groups", `within groups` = "within groups")
  ways[["groups or within groups"]] <- "by whole groups or within them, as suits each column"
  if (!is.null(count)) paste(commas(count), "times,", ways[[attr(x, "permuted", exact = TRUE)]])
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_probes <- function(x, ...) {
  has_design <- !is.null(attr(x, "fold", exact = TRUE))
  c(NextMethod(), if (has_design) c(Probes = probe_design(x), Permuted = permutation_design(x)))
}
