#' Operations, and the parts of a transformer
#'
#' Much of what a model computes belongs to no layer: a ResNet's sums, a transformer's attention.
#' These values have addresses too (names to give as `layers`), which hooks, recorders, extraction,
#' statistics, gradients and edits all take. `find_ops()` lists the operations, and
#' `transformer_parts()` says where each block's parts are. Both follow one forward pass through a
#' copy of the model, and need no weights.
#'
#' @section Operations:
#' `"layer1.0:add"` is an operation in that layer's own `forward`, by torch's name for it; `+`, `+=`
#' and `torch.add` are all `add`. If the layer calls it several times, they are `add#1`, `add#2` and
#' so on, counted through the pass. Operations in the model's own `forward` are `"(model):add"` and
#' the like. A hook's `input` is the operation's arguments.
#'
#' @section Attention:
#' These suffixes can follow the path of a layer that is, or contains, exactly one attention:
#' * `:pattern` is the attention weights, `[row, head, query, key]`.
#' * `:query`, `:key` and `:value` are what enters it, `[row, head, token, feature]`, after any
#'   rotary embedding. Where heads share keys and values, each has its own copy.
#' * `:heads` is each head's mixed values, before the output projection, in the same shape.
#'
#' All can be edited: `hook_ablate(model, "transformer.h.9.attn:heads", units = 10)` turns the
#' tenth head off. `positions` picks a pattern's queries. An edited pattern is used as it is,
#' without being normalised again.
#'
#' This works for `scaled_dot_product_attention`, `nn.MultiheadAttention`, and any softmax whose
#' result multiplies values, so the model needs no reloading. Flash and flex attention, and
#' attention in chunks such as Longformer's, give an error.
#'
#' @inheritParams run_model
#' @param x An input, as for [run_model()]. By default a row is made up, as for [dummy_eval()].
#' @param layers Paths or globs of the layers whose own operations to list. By default, all.
#' @param batch_size Only the first batch of `x` is run.
#' @returns `find_ops()` returns a tibble with a row for each operation in call order: its address
#'   `layer`, its name `op`, and the `shape` of its result.
#'
#'   `transformer_parts()` returns a tibble of `block`, `part` and the address `layer`, for each
#'   block that has attention. The parts are:
#'   * `"block_input"` and `"block_output"`: the residual stream.
#'   * `"attention"` and `"mlp"`: what those add to the stream.
#'   * `"pattern"` and `"heads"`. A decoder's block has these and `"attention"` twice: first for
#'     self-attention, then for cross-attention.
#'   * `"neurons"`: what enters the MLP's last projection. A mixture of experts has none.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' find_ops(load_model("timm/resnet18.a1_in1k"), layers = "layer1.*")
#'
#' model <- load_model("distilbert/distilgpt2")
#' parts <- transformer_parts(model)
#' subset(parts, block == 1)
#' extract_activations(model, "The cat sat.", subset(parts, part == "neurons")$layer)
#' @export
find_ops <- function(model, x = NULL, layers = NULL, batch_size = 32) {
  found <- call_python(
    "find_ops",
    model = as_model(model), x = if (!is.null(x)) as_input(x, model), layers = as_strings(layers),
    batch_size = as_count(batch_size)
  )
  with_shapes(found$values, c(layer = "character", op = "character"))
}

with_shapes <- function(found, types) {
  tibble::add_column(as_table(found, types), shape = new_shapes(found$shape))
}

#' @rdname find_ops
#' @export
transformer_parts <- function(model, x = NULL) {
  found <- call_python(
    "transformer_parts",
    model = as_model(model), x = if (!is.null(x)) as_input(x, model)
  )
  as_table(found$values, c(block = "integer", part = "character", layer = "character"))
}

#' What a model attends to
#'
#' `attention_maps()` gives the weights of each attention, on the model as it is.
#' `attention_rollout()` multiplies them through the layers, with the heads averaged and half of
#' each layer taken to be its skip connection (Abnar and Zuidema, 2020). In a causal model nearly
#' all the weight ends up on the first token, so rollout is best suited to encoders.
#'
#' `autoplot()` draws a heat map of queries by keys for each head. For a vision transformer it draws
#' the class token's attention over the picture, or the mean of all queries if there is no class
#' token. The first 32 pictures are kept in the result for this plot.
#'
#' @inheritParams extract_activations
#' @param layers Paths or globs of layers. Each stands for the attentions in or under it. By
#'   default, all.
#' @param maps A result of `attention_maps()`, or some of its layers. They must be the
#'   self-attention of one sequence, so for an encoder-decoder take the encoder's layers.
#' @returns `attention_maps()` returns a list of arrays `[row, head, query, key]`, named by address,
#'   in call order, with `NA` for padding. It works like the result of [extract_activations()].
#'   The weights of a query sum to 1, less what goes to an attention sink or, in Whisper, to the
#'   silence after the sound.
#'
#'   `attention_rollout()` returns an array `[row, query, key]`.
#' @seealso [find_ops()] for the addresses with which to hook and edit attention.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' maps <- attention_maps(model, "The cat sat on the mat.")
#' maps
#' autoplot(maps, layer = "transformer.h.2.attn", heads = 1:4)
#'
#' encoder <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' autoplot(attention_rollout(attention_maps(encoder, "The cat sat on the mat.")))
#' @export
attention_maps <- function(model, x, layers = NULL, batch_size = 32, progress = interactive(),
                           max_bytes = NULL) {
  found <- call_python(
    "attention_maps",
    model = as_model(model), x = as_input(x, model), layers = as_strings(layers),
    batch_size = as_count(batch_size), progress = as_progress(progress),
    max_bytes = as_bytes(max_bytes), row_names = input_row_names(x)
  )
  new_result(
    as_activations(found), "torchhooks_attention",
    sides = found$sides, patches = found$patches, images = found$images,
    decoder_tokens = found$decoder_tokens
  )
}

#' @rdname attention_maps
#' @export
attention_rollout <- function(maps) {
  call <- environment()
  ok <- is.list(maps) && length(maps) > 0 && all(vapply(maps, is.array, logical(1)))
  check_that(ok, "a list of patterns, as from attention_maps()", maps, "maps", call)
  patterns <- lapply(unclass(maps), as_numbers, "maps", call, allow = "NA")
  sides <- stats::setNames(attr(maps, "sides")[names(maps)], NULL)
  places <- as.character(seq_along(maps))
  labels <- if (length(sides) > 0) list(sides = stats::setNames(sides, places))
  patterns <- as_labelled(stats::setNames(patterns, places), labels)
  rolled <- call_python("attention_rollout", maps = patterns)$values
  rownames(rolled) <- rownames(maps[[1]])
  kept <- attributes(maps)[c("tokens", "token_table", "patches", "images", "decoder_tokens")]
  rlang::exec(
    new_result, rolled, c("torchhooks_rollout", "array"),
    axes = list(`(model)` = c("row", "query", "key")), sides = sides[1], !!!Filter(length, kept)
  )
}

#' @export
print.torchhooks_rollout <- function(x, ...) {
  writeLines(paste0("<attention rollout> ", shape_text(dim(x)), " [row, query, key]"))
  invisible(x)
}
