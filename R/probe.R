#' Where can a property be read off?
#'
#' Fits a linear model from each layer to `outcome`, and scores it on rows that it has not seen.
#'
#' | `outcome` | Model | `metric` | Chance |
#' |---|---|---|---|
#' | a factor or strings | logistic, with balanced classes | balanced accuracy | 1 / classes |
#' | numbers | ridge | R² | 0 or a little less |
#' | a matrix or data frame of numbers | ridge, a penalty for each column | mean R² | likewise |
#'
#' @section Method:
#' The rows are split at random into `folds`, by class where there are classes, and every layer gets
#' the same folds. [set_seed()] makes them repeatable. Within each training set, the features are
#' standardised and the L2 penalty is chosen by three inner folds, which respect `groups` too.
#'
#' `score` is taken of all held-out predictions together, so a fold that lacks a class does not bias
#' it. `se` is its jackknife standard error over the folds. As in all cross-validation, that misses
#' some variance, since the training sets overlap. `control` is the score of the whole procedure on
#' one random permutation of the outcomes.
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
#' @param outcome What to predict, with a value for each row, token or word. `NA` leaves that one
#'   out. If both it and the rows of `x` have names, they are matched by name. Flags are classes,
#'   and classes that are coded as numbers need `factor()`.
#' @param groups A value for each row, token or word, such as its speaker or item. A group stays in
#'   one fold, so that the probe cannot score by recognising it.
#' @param folds The number of folds.
#' @returns A tibble with `layer`, `metric`, `score`, `se` and `control`. The attribute `fold` has
#'   the fold of each row, token or word. For a matrix, the attribute `columns` is a tibble with
#'   `layer`, `column`, `score` and `control`. [autoplot()] draws the scores by layer.
#' @seealso [compare_layers()], `vignette("comparing")`
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' set_seed(1)
#' probe_layers(list(sepals = iris[1:2], petals = iris[3:4]), iris$Species)
#'
#' scores <- probe_layers(list(engine = mtcars[c("cyl", "disp", "hp")]), mtcars[c("mpg", "qsec")])
#' attr(scores, "columns")
#' @export
probe_layers <- function(x, outcome, groups = NULL, folds = 5, layers = NULL,
                         progress = interactive(), max_bytes = NULL) {
  check_that(length(outcome) > 0, "classes, numbers or a matrix", outcome, "outcome", environment())
  found <- call_python(
    "probe_layers",
    x = as_representations(x), outcome = as_variable(outcome), groups = as_variable(groups, TRUE),
    folds = as_count(folds, 2), layers = as_strings(layers), progress = as_progress(progress),
    max_bytes = as_bytes(max_bytes)
  )
  types <- c(layer = "character", metric = "character", score = "double", se = "double")
  table <- as_table(found$values, c(types, control = "double"))
  new_result(
    table, "torchhooks_probes",
    by = found$by, fold = as.integer(found$fold) + 1L, classes = found$classes,
    columns = if (is.list(found$values$columns)) column_scores(found$values, outcome)
  )
}

column_scores <- function(probes, outcome) {
  columns <- colnames(outcome) %||% seq_along(probes$columns[[1]])
  tibble::tibble(
    layer = rep(probes$layer, each = length(columns)), column = rep(columns, length(probes$layer)),
    score = nan_as_na(unlist(probes$columns)), control = nan_as_na(unlist(probes$column_controls))
  )
}

probe_design <- function(x) {
  fold <- stats::na.omit(attr(x, "fold", exact = TRUE))
  classes <- attr(x, "classes", exact = TRUE)
  columns <- attr(x, "columns", exact = TRUE)
  toString(c(
    paste0(commas(length(fold)), " ", attr(x, "by"), "s in ", max(fold), " folds"),
    if (!is.null(classes)) paste(length(classes), "classes"),
    if (!is.null(columns)) paste(commas(length(unique(columns$column))), "columns")
  ))
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_probes <- function(x, ...) {
  c(NextMethod(), if (!is.null(attr(x, "fold", exact = TRUE))) c(Probes = probe_design(x)))
}
