#' Patch or ablate each part in turn
#'
#' Runs `x` once for each cell, which is a layer or a place in it, with that cell's values taken
#' from the run on `source`, or ablated. It works for any model, of texts or of pictures.
#'
#' Cells share a batch, and what comes before the patch is computed once. Hooks that only watch do
#' not see these passes; edits apply to them. `method = "gradient"` is attribution patching: it
#' estimates all cells from one backward pass, and is rough where a patch is a large change, as at
#' a block's whole output.
#'
#' @inheritParams layer_gradients
#' @inheritParams extract_activations
#' @param target What is scored: a class or token for all rows or for each, one of the [targets],
#'   or a function of the output, as in [layer_gradients()]. It has no default.
#' @param batch_size The most rows in a pass, counting each cell's copies of them.
#' @param layers Addresses or globs of the layers to sweep, such as `"transformer.h.*"`. For heads
#'   they end in `:heads`; [transformer_parts()] lists them.
#' @param source The input whose values are patched in: a row for each row of `x`, or a single one.
#'   Each text must have as many tokens as its partner. A table's columns are matched by name.
#' @param by Names of [axes()] to go along one place at a time, such as `"head"`, `"token"` or
#'   `"channel"`. By default each layer is patched whole. Tokens count from each text's start, and a
#'   text that is too short for a cell keeps its score.
#' @param ablate Instead of `source`: `"zero"`, or `"mean"` for each feature's mean over all rows
#'   and real positions of `x`.
#' @param positions Where the *score* is read, among each row's real tokens: from 1 or back from -1,
#'   as one vector or a list with one for each row. By default it is read at the mask of a masked
#'   model, and otherwise at the last token. Unlike the `positions` of [hook_patch()], it does not
#'   limit what is patched; to patch one token at a time, use `by = "token"`.
#' @param method `"exact"` or `"gradient"`.
#' @returns A tibble with `layer`, a column for each axis in `by`, the mean `score` over the rows,
#'   and `recovered`: how far the score moved from that of `x` (0) to that of `source` (1), or `NA`
#'   for an ablation or where those are equal. The attributes `score` and `source_score` are those
#'   two.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' found <- patch_sweep(
#'   model, "The city of Rome is in", versus(" France", " Italy"), "transformer.h.*",
#'   source = "The city of Paris is in", by = "token"
#' )
#' autoplot(found)
#' @export
patch_sweep <- function(model, x, target, layers, source = NULL, by = NULL, ablate = NULL,
                        positions = NULL, method = "exact", batch_size = 32,
                        progress = interactive()) {
  found <- call_python(
    "patch_sweep",
    model = as_model(model), x = as_input(x, model), target = as_target(target, x = x),
    layers = as_strings(layers),
    source = if (!is.null(source)) as_partner(source, x, model, "source"),
    by = as_strings(by), ablate = as_string(ablate, null = TRUE),
    positions = as_token_positions(positions), method = as_string(method),
    batch_size = as_count(batch_size), progress = as_progress(progress)
  )
  axes <- stats::setNames(rep("integer", length(by)), by)
  table <- as_table(
    found$values, c(layer = "character", axes, score = "double", recovered = "double")
  )
  table[by] <- lapply(table[by], `+`, 1L)
  new_result(
    table, "torchhooks_sweep",
    score = found$score, source_score = found$source_score, tokens = found$tokens, by = by,
    positions = positions
  )
}

# A share that is recovered means little if these two hardly differ.
reference_scores <- function(x) {
  scores <- c(x = attr(x, "score", exact = TRUE), source = attr(x, "source_score", exact = TRUE))
  if (length(scores) > 0) toString(paste(names(scores), "scores", signif(scores, 3)))
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_sweep <- function(x, ...) {
  positions <- attr(x, "positions", exact = TRUE)
  where <- if (is.list(positions)) "each row's `positions`" else paste("token", toString(positions))
  read_at <- paste0("read at ", where, "; this does not limit what is patched")
  c(NextMethod(), Unedited = reference_scores(x), Score = if (!is.null(positions)) read_at)
}
