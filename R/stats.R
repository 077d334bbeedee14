#' Statistics of layers during training
#'
#' At each training step, records for each layer the mean, standard deviation, share near zero
#' and number of non-finite values of its output (the first tensor, if it is nested). A step is a
#' forward pass in training mode, so validation batches are left out. No activations are kept.
#'
#' @section What `summary()` reports:
#' * `nonfinite`: the first layer and step with a `NaN` or infinite value.
#' * `exploding`: a root mean square that ends above 1000, or above 100 times its first value
#'   (counted as at least 1); or a gradient norm above 10,000.
#' * `vanishing`: a root mean square below 0.001 that is not zero; or a gradient norm below a
#'   millionth of the largest layer's.
#' * `saturated`: a tanh or sigmoid layer whose outputs lie so near its limits that its mean slope
#'   is under a fifth of its steepest, so that little gradient gets through. In the last layer of a
#'   classifier that has learnt its task, that is no fault. It is found only if you watch that
#'   layer, or a `Sequential` that ends in it.
#' * `dead`: at least 98% of the values near zero. By fastai's definition that includes negative
#'   ones, which matters only if a ReLU follows.
#'
#' These are rules of thumb. Apart from non-finite and exploding values, they go by the median of
#' the last five recorded steps, so a spike that has passed is not reported. The plot shows it.
#'
#' @inheritParams Recorder
#' @param every Record every so many steps, starting with the first.
#' @param hist If `TRUE`, also keep a histogram for [autoplot()], with a bin for each factor of two
#'   from 2^-14 to 2^14 on each side of zero. For large outputs it is estimated from an even
#'   sample of about 65,536 values; the other statistics are always exact.
#' @param grad If `TRUE`, also record the norm of the gradient at the output. Under a gradient
#'   scaler it is the norm of the scaled gradient.
#' @param near_zero `"abs"` counts values with `abs(x) <= threshold`. `"fastai"` counts
#'   `x <= threshold` as fastai does, which includes every negative value.
#' @param threshold The limit for `near_zero`.
#' @param training_only If `FALSE`, passes in eval mode count as steps too.
#' @param x,object The statistics hook, or an [ActivationStats()] callback after a fit.
#' @param row.names,optional,... Not used.
#' @returns A live hook, which works with [with_hooks()] and its relatives. `as.data.frame()`
#'   gives a table with the columns `step`, `layer`, `mean`, `sd`, `near_zero`, `nonfinite` and, if
#'   asked for, `grad_norm`; it can be saved and plotted without Python. `summary()` gives a tibble
#'   of findings with the columns `layer`, `problem`, `step` and `detail`. The problem has held
#'   since that `step`. For a problem with the gradient, `step` is the latest one.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' torch <- reticulate::import("torch")
#' model <- torch$nn$Sequential(torch$nn$Linear(4L, 8L), torch$nn$ReLU(), torch$nn$Linear(8L, 3L))
#' runner <- Runner(model, "cross_entropy", torch$optim$SGD(model$parameters(), lr = 0.05))
#'
#' stats <- hook_stats(model, grad = TRUE)
#' losses <- with_hooks(stats, run_batches(runner, iris[1:4], iris$Species, shuffle = TRUE))
#' head(as.data.frame(stats))
#' summary(stats)
#' @export
hook_stats <- function(model, layers = NULL, every = 1, hist = FALSE, grad = FALSE,
                       near_zero = "abs", threshold = 0.05, training_only = TRUE) {
  stats <- call_python(
    "hook_stats",
    model = as_modules(model), layers = as_strings(layers), every = as_count(every),
    hist = as_flag(hist), grad = as_flag(grad), near_zero = as_string(near_zero),
    threshold = threshold, training_only = as_flag(training_only), .live = TRUE
  )
  new_watcher(stats, "torchhooks_stats")
}

#' @rdname hook_stats
#' @export
as.data.frame.torchhooks_stats <- function(x, row.names = NULL, optional = FALSE, ...) {
  found <- call_python("stats_table", hook = x)
  types <- stats::setNames(rep("double", length(found$values)), names(found$values))
  rows <- as.data.frame(as_table(found$values, replace(types, "layer", "character")))
  rows$step <- rows$step + 1
  histogram <- if (!is.null(found$edges)) c(rows[c("step", "layer")], found[c("edges", "counts")])
  new_result(rows, "torchhooks_stats_table", histogram = histogram)
}

#' @rdname hook_stats
#' @export
summary.torchhooks_stats <- function(object, ...) {
  types <- c(layer = "character", problem = "character", step = "double", detail = "character")
  findings <- as_table(call_python("method", obj = object, name = "summary")$values, types)
  findings$step <- findings$step + 1
  is_empty <- nrow(findings) == 0 && nrow(suppressWarnings(as.data.frame(object))) == 0
  new_result(findings, "torchhooks_findings", no_data = if (is_empty) TRUE)
}

#' @export
format.torchhooks_stats <- function(x, ...) {
  paste0(hook_heading(x, "Statistics"), ", ", commas(x$steps), " steps seen")
}

without_findings <- function(x) {
  if (isTRUE(attr(x, "no_data"))) {
    return("No step has been recorded, so nothing is known of the layers' health.")
  }
  "No watched layer looks dead, saturated, exploding or vanishing, and all values are finite."
}

has_finding_columns <- function(x) identical(names(x), c("layer", "problem", "step", "detail"))

#' @export
print.torchhooks_findings <- function(x, ...) {
  if (!has_finding_columns(x)) {
    return(NextMethod())
  }
  lines <- paste0("Layer '", x$layer, "': ", x$problem, " since step ", x$step, ". ", x$detail)
  lines <- strwrap(lines, getOption("width"), exdent = 2)
  writeLines(if (nrow(x) == 0) without_findings(x) else lines)
  invisible(x)
}

#' @exportS3Method knitr::knit_print
knit_print.torchhooks_findings <- function(x, ...) {
  columns <- lapply(x, as.character)
  align <- rep("l", ncol(x))
  as_markdown(if (nrow(x) == 0) without_findings(x) else markdown_table(columns, align))
}
