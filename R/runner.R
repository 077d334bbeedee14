#' Evaluate or train a model batch by batch
#'
#' A small loop for a plain torch model. With an optimizer it trains, in training mode; without,
#' it evaluates and leaves the model as it was. Either way each layer's mode is restored.
#'
#' @section Events:
#' Attach functions with [register_hook()]. They run in the order they were registered.
#' * `"batch_start"`: `function(counter, step_count, batch_size, data)` gets the epoch from 1, the
#'   number of rows run so far in this call, this batch's size, and the batch as a loader yields
#'   it (for other input, a list of the inputs and the target).
#' * `"batch_end"`: `function(counter, step_count, batch_size, data, pred, losses)`, after the
#'   update, also gets the prediction and a named list of the losses. `step_count` now includes
#'   this batch.
#' * `"epoch_end"`: `function(counter, step_count, losses)`, after any validation, gets a named list
#'   with each loss's mean over the epoch, and with `valid_loss` if there is validation data.
#'
#' @param model A torch module or a Learner.
#' @param loss `"cross_entropy"`, `"mse"`, `"bce_with_logits"`, a torch loss, or a
#'   `function(output, target)` that computes with tensors. A named list gives several, which are
#'   added up. A function of yours gets the target in the shape you gave it, so mind that torch
#'   broadcasts a vector against a column.
#' @param optimizer A torch optimizer, or `NULL` to evaluate.
#' @param runner A `Runner`.
#' @param y The targets, one per row of `x`. For a Learner, a factor or strings are matched with its
#'   classes by label. For other models, a factor's levels must be all the classes, in the model's
#'   order; another number of levels gives a warning. Numeric class labels must start at 0. Without
#'   `y`, a tabular Learner finds its outcome in `x`. A data loader then supplies the targets too,
#'   and keeps its own batch size and order.
#' @param x_valid,y_valid Validation data, which is evaluated after each epoch. That happens in eval
#'   mode, fires no batch events, and does not change the course of training. Columns are matched
#'   with those of `x` and `y` by name, and a factor's levels with those of `y` by label. A
#'   [Recorder()] keeps these rows too, unless it has `training_only = TRUE`.
#' @param epochs The number of passes over `x`.
#' @param shuffle If `TRUE`, each epoch has a new order, drawn by torch's random generator.
#' @inheritParams extract_activations
#' @returns `Runner()` returns a live `Runner`. `run_batches()` returns a tibble with a row per
#'   batch and the columns `epoch`, `batch`, `rows`, `loss` and any named losses, which has an
#'   [autoplot()] method. With validation data, each epoch's last row also has `valid_loss`, the
#'   mean of the validation batches' losses, weighted by their rows.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' torch <- reticulate::import("torch")
#' model <- torch$nn$Linear(4L, 3L)
#' runner <- Runner(model, "cross_entropy", torch$optim$Adam(model$parameters(), lr = 0.1))
#'
#' report <- function(counter, step_count, losses) cat("epoch", counter, losses$valid_loss, "\n")
#' handle <- register_hook(runner, "epoch_end", report)
#' held <- seq(5, 150, by = 5)
#' run_batches(runner, iris[-held, 1:4], iris$Species[-held],
#'   epochs = 2, shuffle = TRUE, x_valid = iris[held, 1:4], y_valid = iris$Species[held]
#' )
#' @export
Runner <- function(model, loss = NULL, optimizer = NULL) {
  runner <- call_python(
    "Runner",
    model = as_model(model), loss = per_layer(loss, as_loss), optimizer = optimizer, .live = TRUE
  )
  new_live(runner, "torchhooks_runner")
}

as_loss <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  as_name_or_function(x, "value", arg, call, takes = c("output", "target"))
}

#' @rdname Runner
#' @export
run_batches <- function(runner, x, y = NULL, batch_size = 32, epochs = 1, shuffle = FALSE,
                        progress = interactive(), x_valid = NULL, y_valid = NULL) {
  check_that(is_python(runner), "a Runner", runner, "runner", environment())
  if (is_named_table(y) && is_named_table(y_valid)) {
    y_valid <- in_column_order(y_valid, colnames(y), "y_valid", environment(), "y")
  }
  y_valid <- with_levels_of(y_valid, y, runner$model)
  history <- call_python(
    "run_batches",
    runner = runner, x = as_input(x, runner$model), y = as_targets(y, runner$model),
    batch_size = as_count(batch_size), epochs = as_count(epochs), shuffle = as_flag(shuffle),
    progress = as_progress(progress), row_names = input_row_names(x),
    x_valid = if (!is.null(x_valid)) as_partner(x_valid, x, runner$model, "x_valid"),
    y_valid = as_targets(y_valid, runner$model)
  )
  history$epoch <- history$epoch + 1
  history$batch <- history$batch + 1
  new_result(tibble::as_tibble(history), "torchhooks_losses")
}

is_named_table <- function(x) !is_python(x) && length(dim(x)) == 2 && length(colnames(x)) > 1

with_levels_of <- function(y_valid, y, model, call = rlang::caller_env()) {
  column <- function(x) if (is.data.frame(x) && ncol(x) == 1) x[[1]] else x
  y <- column(y)
  y_valid <- column(y_valid)
  if (is.null(y) || is.null(y_valid)) {
    return(y_valid)
  }
  has_labels <- is.factor(y_valid) || is.character(y_valid)
  classes <- learners_classes(y, model) %||% if (!is.factor(y)) learners_classes(y_valid, model)
  if (!is.null(classes)) {
    what <- "a class of the Learner"
    return(if (has_labels) by_label(y_valid, classes, "y_valid", what, call) else y_valid)
  }
  expected <- if (is.factor(y)) "a factor, as `y` is" else "numbers, as `y` is"
  check_that(has_labels == is.factor(y), expected, y_valid, "y_valid", call)
  if (has_labels) by_label(y_valid, levels(y), "y_valid", "a level of `y`", call) else y_valid
}

# Called directly, these methods would hand Python an unguarded R function.
#' @export
`$.torchhooks_runner` <- function(x, name) {
  event <- sub("^register_(.+)_hook$", "\\1", name)
  if (event == name) NextMethod() else function(hook) register_hook(x, event, hook)
}

#' @export
format.torchhooks_runner <- function(x, ...) {
  type <- function(object) sub(".*[.]", "", class(object)[[1]])
  action <- if (is.null(x$optimizer)) "evaluates" else "trains"
  optimizer <- if (!is.null(x$optimizer)) paste(" with", type(x$optimizer))
  paste0("<Runner> ", action, " ", type(x$model), optimizer)
}

#' Attach a function to any Python hook point
#'
#' Calls the method `register_<event>_hook` of `x`: of a [Runner()], a module, an optimizer, a
#' `PackageExporter`, a PyTorch Geometric layer, or anything else that follows torch's convention.
#' An R function is as safe here as in [Hook()], but it gets the object's own values, not copies.
#'
#' @param x A Python object.
#' @param event The event's name, such as `"batch_end"`, `"forward_pre"` or `"step_post"`. An
#'   unknown one is an error that lists those that `x` has.
#' @param fn An R or Python function with the arguments that the event passes. Tuples and
#'   dictionaries arrive as lists.
#' @param modify If `TRUE`, a result other than `NULL` is passed back, with lists and arrays
#'   turned into the tuples, dictionaries and tensors that they replace.
#' @param model Another name for `x`. If you use it, name the other arguments too.
#' @param ... Named options for the registering method, such as `with_kwargs = TRUE`.
#' @returns A live handle, which works with [with_hooks()] and its relatives.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Identity()
#' double_it <- function(module, args) list(args[[1]] * 2)
#' with_hooks(register_hook(model, "forward_pre", double_it, modify = TRUE), run_model(model, 1:3))
#' @export
register_hook <- function(x, event, fn, modify = FALSE, ..., model = NULL) {
  x <- or_model(x, model)
  check_that(is_python(x), "a Python object", x, "x", environment())
  fn <- as_callback(fn, if (as_flag(modify)) "value" else "boxed")
  handle <- call_python(
    "register_hook",
    x = x, event = as_string(event), fn = fn, modify = modify, ..., .live = TRUE
  )
  invisible(new_watcher(handle))
}
