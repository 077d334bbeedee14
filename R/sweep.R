#' Patch or ablate each part in turn
#'
#' Runs `x` once for each *cell*, which is a whole layer or one part of it, such as a head or a
#' token. In each run, that cell's values are replaced by those from the run on `source` (activation
#' patching), or are ablated. It works for any model, of texts or of pictures.
#'
#' Several cells run in one batch, and what comes before the patch is computed once. Hooks that only
#' watch do not see these passes; edits apply to them. `method = "gradient"` is attribution
#' patching: it estimates all cells from one backward pass, and is rough where a patch is a large
#' change, as at a block's whole output.
#'
#' @section Paths:
#' With `to`, what is patched reaches only those receivers, and only directly: every attention and
#' MLP in between keeps its unpatched output. The receivers and all that follows them are computed
#' afresh. That is path patching (Wang et al. 2022). A cell that comes after all the receivers
#' changes nothing.
#'
#' A receiver is `"output"`, an MLP such as `"L9MLP"`, a head's queries, keys or values such as
#' `"L9H6.q"`, or `"L9H6"` for all three. These count from 0, as in [edge_attribution()]. It may
#' also be the address of an MLP, of an attention, or of its `:query`, `:key` or `:value` for all
#' heads. The model must be a transformer whose blocks only add to their residual stream.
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
#' @param by Names of [axes()] along which to patch one index at a time, such as `"head"`, `"token"`
#'   or `"channel"`. By default each layer is patched whole. Tokens count from each text's start,
#'   and a text that is too short for a cell keeps its unpatched score.
#' @param ablate Instead of `source`: `"zero"`, or `"mean"` for each feature's mean over all rows
#'   and real positions of `x`.
#' @param positions Where the *score* is read, among each row's real tokens: from 1 or back from -1,
#'   as one vector or a list with one for each row. By default it is read at the mask of a masked
#'   model, and otherwise at the last token. Unlike the `positions` of [hook_patch()], it does not
#'   limit what is patched; to patch one token at a time, use `by = "token"` or `at`.
#' @param method `"exact"` or `"gradient"`.
#' @param at The tokens to patch, as a list named by their roles, so that texts of unequal length
#'   line up: `list(subject = c(4, 5, 4), end = -1)`. Each role has one position for all rows or one
#'   for each, or for several tokens a list of vectors. The roles are patched in turn. They count
#'   as in [token_table()], which includes any start token and a chat's template.
#' @param to The receivers of a path, by name or address.
#' @param per_row Whether to give a separate result for each row of `x`, rather than their mean.
#' @returns A tibble with `layer`, a column for each axis in `by`, the mean `score` over the rows,
#'   and `recovered`: how far the score moved from that of `x` (0) to that of `source` (1), or `NA`
#'   for an ablation or where those two scores are equal. The attributes `score` and `source_score`
#'   hold the two scores. `se` is the standard error of `score` over the rows. `change` is the score
#'   less that of `x`. **Judge an effect by `change_se`**, which is a paired standard error: each
#'   row is compared with its own unpatched score. `recovered_se` is the standard error of
#'   `recovered`.
#'
#'   With `at` there is a column of that name. Heads count from 1 in `head`, and have a `label` as
#'   in papers, which counts from 0. With `per_row`, the table begins with `row` and any `name`, has
#'   no standard errors, and `recovered` is computed from that row's own two scores. Only means can
#'   be plotted.
#' @references Wang et al. (2022). Interpretability in the wild: a circuit for indirect object
#'   identification in GPT-2 small. arXiv:2211.00593.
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
                        progress = interactive(), at = NULL, to = NULL, per_row = FALSE,
                        max_bytes = NULL) {
  check_same_order(result_row_names(x), positions = names(positions))
  if (!inherits(source, "torchhooks_input") || !inherits(x, "torchhooks_input")) {
    check_same_order(result_row_names(x), source = result_row_names(source)) # or Python does
  }
  to <- if (is.factor(to)) as.character(to) else to
  found <- call_python(
    "patch_sweep",
    model = as_model(model), x = as_input(x, model), target = as_target(target, x = x),
    layers = as_strings(layers),
    source = if (!is.null(source)) as_partner(source, x, model, "source"),
    by = as_strings(by), ablate = as_string(ablate, null = TRUE),
    positions = as_token_positions(positions), method = as_string(method),
    batch_size = as_count(batch_size), progress = as_progress(progress),
    at = as_roles(at, x), to = as_strings(to), per_row = as_flag(per_row),
    max_bytes = as_bytes(max_bytes)
  )
  columns <- found$values
  if (per_row) {
    names <- result_row_names(x)[columns$row + 1] %||% columns$name
    columns$name <- if (!all(is.na(names))) names
  }
  types <- ifelse(names(columns) %in% c("layer", "name", "at", "label"), "character", "double")
  table <- as_table(lapply(columns, nan_as_na), stats::setNames(types, names(columns)))
  counted <- c(if (per_row) "row", by)
  table[counted] <- lapply(table[counted], function(places) as.integer(places) + 1L)
  new_result(
    table, "torchhooks_sweep",
    score = found$score, source_score = found$source_score, tokens = found$tokens, by = by,
    positions = positions, ablate = ablate, method = method, to = to,
    order = list(layer = unique(table$layer), at = names(at))
  )
}

as_roles <- function(at, x, call = rlang::caller_env()) {
  if (is.null(at)) {
    return(NULL)
  }
  if (length(at) == 0 || !rlang::is_dictionaryish(at)) {
    message <- "Each role in `at` needs a name of its own, as in `list(subject = 2, end = -1)`."
    abort_torchhooks("argument", message, call = call)
  }
  lapply(as.list(at), function(role) {
    as_token_positions(as.list(in_order_of_rows(role, result_row_names(x), "at", call)), "at", call)
  })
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
  to <- attr(x, "to", exact = TRUE)
  c(
    NextMethod(),
    Unedited = reference_scores(x), Score = if (!is.null(positions)) read_at,
    Paths = if (!is.null(to)) paste("directly to", toString(to))
  )
}
