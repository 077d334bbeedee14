#' Record layers during your own loop
#'
#' Keeps every row of every batch that passes through the layers, or a running reduction over the
#' rows. Rows come in the order of your input, with their names if this package ran the batches. To
#' have the batches run for you as well, use [extract_activations()].
#'
#' @inheritParams extract_activations
#' @param model A model, or a list of modules.
#' @param what `"output"`, `"input"`, `"grad_output"` or `"grad_input"`.
#' @param reduction `NULL` keeps all rows. `"sum"`, `"mean"`, `"var"`, `"min"` or `"max"` reduce
#'   over rows in double precision and constant memory, skipping padding. A
#'   `function(accumulated, batch)` gets its own last result, at first `NULL`, and a tensor.
#' @param condition A function of no arguments, or of `(module, input, output)`, that returns
#'   whether to record this call.
#' @param training_only If `TRUE`, record only while the model is in training mode.
#' @param trainable_only If `TRUE`, record only layers that have a trainable parameter.
#' @param max_bytes When a batch would take the recorded rows past this size, the recorder warns,
#'   stops and keeps the earlier batches. By default, a quarter of the memory.
#' @param recorder A `Recorder`.
#' @returns A live `Recorder`, which is read with [activations()] and works with [with_hooks()]
#'   and its relatives. `recorder$drop(layers)` stops recording some layers and frees their rows.
#'   `n_samples()` returns the rows seen by each layer, as a named vector.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 3L), nn$ReLU())
#'
#' recorder <- Recorder(model, reduction = "mean")
#' with_hooks(recorder, for (batch in split(iris[1:4], iris$Species)) run_model(model, batch))
#' n_samples(recorder)
#' activations(recorder)
#' @export
Recorder <- function(model, layers = NULL, what = "output", pool = NULL, reduction = NULL,
                     condition = NULL, training_only = FALSE, trainable_only = FALSE,
                     max_bytes = NULL, element = NULL, batch_dim = NULL) {
  recorder <- call_python(
    "Recorder",
    model = as_modules(model), layers = as_strings(layers), what = as_string(what),
    pool = per_layer(pool, as_pool),
    reduction = if (!is.null(reduction)) {
      as_name_or_function(reduction, "boxed", takes = c("so_far", "batch"))
    },
    condition = if (!is.null(condition)) {
      as_callback(condition, "flag", takes = c("module", "input", "output"))
    },
    training_only = as_flag(training_only), trainable_only = as_flag(trainable_only),
    max_bytes = as_bytes(max_bytes), element = per_layer(element, as_element),
    batch_dim = per_layer(batch_dim, as_index), .live = TRUE
  )
  structure(new_watcher(recorder, "torchhooks_recorder"), reduces = !is.null(reduction))
}

as_name_or_function <- function(x, result, arg = rlang::caller_arg(x), call = rlang::caller_env(),
                                takes = "value") {
  if (is.character(x)) as_string(x, FALSE, arg, call) else as_callback(x, result, arg, call, takes)
}

#' @rdname Recorder
#' @export
n_samples <- function(recorder) {
  check_that(is_python(recorder), "a Recorder", recorder, "recorder", environment())
  unlist(call_python("n_samples", recorder = recorder))
}

#' @export
format.torchhooks_recorder <- function(x, ...) {
  rows <- n_samples(x)
  c(
    paste0(hook_heading(x, paste0("Recorder of ", x$what, "s")), if (x$full) ", full"),
    listing_lines(names(rows), paste(commas(as.double(rows)), "rows"))
  )
}
