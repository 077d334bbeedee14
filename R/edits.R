#' Change what layers give or take
#'
#' `hook_edit()` replaces a value by a function of it. `hook_ablate()` sets whole layers or some
#' units to a constant or their mean. `hook_patch()` puts in values recorded on another input.
#'
#' Edits apply before any hook that watches the same layer, in the order they were made, and last
#' until they are removed. Gradients flow through what is not replaced by a constant. Your own
#' arrays and tensors are copied, never written to.
#'
#' @inheritParams run_model
#' @param layers Paths or globs of the layers to change.
#' @param fn A function that gets a copy of the tensor, and the layer's name if it has an argument
#'   `layer`. It returns the replacement: a tensor, or an R array, which counts as a constant for
#'   gradients. The shape must stay the same.
#' @param what `"output"` or `"input"`.
#' @param units Positions along `dim`, from 1. By default, all.
#' @param dim The dimension that `units` counts along: 2 for channels and features, or `-1` for
#'   the last, which holds a transformer's units.
#' @param value A number, one number per unit, or `"mean"` for each unit's mean over the batch and
#'   all positions. That makes the result depend on the batch; for a data set's means, pass them as
#'   numbers.
#' @param values An array for one layer, a list named by layer as from [activations()], or the
#'   hooks that hold them. A single row is used for every row of the batch.
#' @param element Which part of a nested value to change, by name or position. By default its
#'   first tensor.
#' @returns A live hook, which works with [with_hooks()] and its relatives.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 3L), nn$Identity())
#' x <- iris[c(1, 51), 1:4]
#'
#' with_hooks(hook_edit(model, "0", function(value) value * 10), run_model(model, x))
#' with_hooks(hook_ablate(model, "0", units = 2), run_model(model, x))
#'
#' other <- extract_activations(model, iris[101, 1:4], "0")
#' with_hooks(hook_patch(model, "0", other, units = 1), run_model(model, x))
#' @export
hook_edit <- function(model, layers, fn, what = "output", element = NULL) {
  new_watcher(call_python(
    "hook_edit", as_model(model), as_strings(layers), as_callback(fn, "value"), as_string(what),
    as_element(element),
    .live = TRUE
  ))
}

#' @rdname hook_edit
#' @export
hook_ablate <- function(model, layers, units = NULL, dim = 2, value = 0, element = NULL) {
  value <- if (is.character(value)) as_string(value) else as_targets(value)
  new_watcher(call_python(
    "hook_ablate", as_model(model), as_strings(layers), as_indices(units), as_dimension(dim),
    value, as_element(element),
    .live = TRUE
  ))
}

#' @rdname hook_edit
#' @export
hook_patch <- function(model, layers, values, units = NULL, dim = 2, element = NULL) {
  new_watcher(call_python(
    "hook_patch", as_model(model), as_strings(layers), as_patches(values), as_indices(units),
    as_dimension(dim), as_element(element),
    .live = TRUE
  ))
}

# Padding may be there, as long as it is not patched in.
as_patches <- function(values, call = rlang::caller_env()) {
  if (is_python(values) || is.null(values)) {
    return(values)
  }
  if (is.list(values) && !is.data.frame(values)) {
    return(lapply(values, as_patches, call = call))
  }
  as_numbers(values, "values", call, allow = "NA")
}
