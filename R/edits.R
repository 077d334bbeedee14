#' Change what layers give or take
#'
#' `hook_edit()` replaces a value by a function of that value. `hook_ablate()` sets whole layers,
#' some units or some directions to a constant or their mean. `hook_patch()` puts in values recorded
#' on another input.
#'
#' Edits apply before any hook that watches the same layer, in the order they were made, and last
#' until they are removed. Gradients flow through what is not replaced by a constant. Your own
#' arrays and tensors are copied, never written to. An edit whose layer is never called gives a
#' warning, at the end of a run or when it is removed.
#'
#' The attention weights that a module returns are a by-product, and changing them changes nothing
#' else. Edit `:pattern` or `:heads` instead (see [find_ops()]): in GPT-2, the second head is turned
#' off by `hook_ablate(model, "transformer.h.0.attn:heads", units = 2)`. At `:heads`, a whole head
#' is one unit, so `"mean"` replaces it by a single number. To replace it by its mean vector, give a
#' `reference` too.
#'
#' @inheritParams run_model
#' @param layers Addresses of the layers to change, such as `"layer1.0.relu#2"` or `"fc:input"`,
#'   with globs if you like. See [torchhooks-package].
#' @param fn A function that gets a copy of the tensor, and the layer's name if it has an argument
#'   `layer`. It returns the replacement: a tensor, or an R array, which counts as a constant for
#'   gradients. The shape must stay the same. The function gets the whole batch with any padding,
#'   even if you give `positions`, so use `batch_size = 1` for a function that works across tokens.
#' @param what `"output"` or `"input"`.
#' @param units Indices along `dim`, from 1. By default, all. If `dim` is the row axis, the indices
#'   count through the whole input, not within a batch.
#' @param dim The axis that `units` counts along: a name such as `"channel"` or `"feature"` (see
#'   [axes()]), or a dimension of the layer's own tensor, from 1 or back from -1. The default suits
#'   maps and tables. In a transformer the default axis holds the tokens, so `units` gives a warning
#'   unless you state `dim`.
#' @param positions Where to edit, among each row's real tokens: from 1, or back from -1. One vector
#'   serves all rows. A list has one vector for each row, in the order of the rows, and a vector may
#'   be empty. By default, all. [token_table()] shows them; a learned prompt does not count. In a
#'   vision transformer they count along all tokens, so 1 is the class token.
#' @param value A number, one number per unit, or `"mean"` for each unit's mean over all real
#'   positions of all rows in the batch, whichever `positions` are changed. A row's result then
#'   depends on the other rows; a `reference` avoids that. For a transformer's features, set
#'   `dim = "feature"`. Heads also take a matrix `[head, feature]`, with a row for each of `units`.
#' @param direction A vector over the layer's features or channels, or a matrix with one in each
#'   column, such as a probe's `coef()`. The subspace that the directions span is projected out, and
#'   the rest is unchanged. With a `reference` and `value = "mean"`, the component in that subspace
#'   is set to its mean in the reference.
#' @param reference An input, which is run when the edit is made. With `value = "mean"`, each
#'   feature, channel or head then gets its mean over that input's rows and real positions, as in
#'   `patch_sweep(ablate = "mean")`. The mean includes each text's first token, whose vector in a
#'   language model is often huge, and shifts the mean of short texts.
#' @param batch_size,progress The rows in each pass of `reference`, and whether to show a bar.
#' @param values An array for one layer, a list named by layer as from [activations()] or
#'   [extract_activations()], or the hooks that hold them. If the values have as many rows as the
#'   input, they are matched to its rows by order, however the rows are batched. A single row is
#'   used for every row, and values with one batch's rows are used for every batch. Each text must
#'   have as many tokens as its patch, unless you give `positions`, which are then counted
#'   separately in the text and in the patch. An array taken out of [activations()] of hooks no
#'   longer says where its padding is, so pass the whole list.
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
#'
#' encoder <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' edit <- hook_ablate(encoder, "encoder", units = 1:2, dim = "feature", positions = -1)
#' found <- with_hooks(edit, extract_activations(encoder, c("Cats purr.", "No."), "encoder"))
#' found$encoder[, , 1]
#' @export
hook_edit <- function(model, layers, fn, what = "output", element = NULL, positions = NULL) {
  new_watcher(call_python(
    "hook_edit",
    model = as_model(model), layers = as_strings(layers),
    fn = as_callback(fn, "value", takes = "value"),
    what = as_string(what), element = as_element(element),
    positions = as_token_positions(positions), .live = TRUE
  ))
}

#' @rdname hook_edit
#' @export
hook_ablate <- function(model, layers, units = NULL, dim = 2, value = 0, element = NULL,
                        positions = NULL, direction = NULL, reference = NULL, batch_size = 32,
                        progress = interactive()) {
  value <- if (is.character(value)) as_string(value) else as_targets(value)
  stated <- if (!missing(dim)) list(dim = as_dimension(dim))
  new_watcher(call_python(
    "hook_ablate",
    model = as_model(model), layers = as_strings(layers), units = as_indices(units), !!!stated,
    value = value, element = as_element(element), positions = as_token_positions(positions),
    direction = as_targets(direction),
    reference = if (!is.null(reference)) as_input(reference, model),
    batch_size = as_count(batch_size), progress = as_progress(progress), .live = TRUE
  ))
}

#' @rdname hook_edit
#' @export
hook_patch <- function(model, layers, values, units = NULL, dim = 2, element = NULL,
                       positions = NULL) {
  stated <- if (!missing(dim)) list(dim = as_dimension(dim))
  patches <- as_patches(values)
  labels <- labels_for_python(values)
  new_watcher(call_python(
    "hook_patch",
    model = as_model(model), layers = as_strings(layers), units = as_indices(units), !!!stated,
    values = if (is.null(labels)) patches else as_labelled(patches, labels),
    element = as_element(element), positions = as_token_positions(positions), .live = TRUE
  ))
}

# Padding may be there, as long as it is not patched in.
as_patches <- function(values, call = rlang::caller_env()) {
  if (is_python(values) || is.null(values)) {
    return(values)
  }
  if (is.list(values) && !is.data.frame(values)) {
    return(lapply(check_nesting(values, "values", call), as_patches, call = call))
  }
  as_numbers(values, "values", call, allow = "NA")
}
