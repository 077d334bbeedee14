#' Find a circuit, and test it
#'
#' In a transformer, every head and MLP adds to a residual stream, from which all later ones read.
#' An *edge* is what one of them passes to one reader. `edge_attribution()` estimates, for every
#' edge, how the score on `x` would change if that edge alone carried its value from `source`.
#' `circuit_score()` runs the model with only some edges, so that a circuit is tested and not just
#' drawn.
#'
#' @section Nodes:
#' Senders are `"input"` (the embeddings), heads such as `"L9H6"` and MLPs such as `"L9MLP"`.
#' Receivers are MLPs, `"output"`, and each head's queries, keys and values: `"L9H6.q"`, `"L9H6.k"`
#' and `"L9H6.v"`. **These names count from 0**, as papers do. Each query head has keys and values
#' of its own, also where the model shares them. A receiver reads the stream before its norm.
#'
#' The nodes are those of [transformer_parts()], and the model's own blocks compute them. A model
#' whose stream is not the sum of these nodes is refused, with the reason: BERT normalises its
#' stream, and Gemma 2 normalises the sum of its heads. Your edits apply, as long as the stream
#' remains the sum of the nodes.
#'
#' @section Method:
#' An edge's `effect` is its sender's change from `x` to `source`, times the gradient at its
#' receiver. With several `steps`, the gradient is the mean of those at `k / steps` of the way from
#' the embeddings of `source` to those of `x`, for `k` from 1 to `steps`. One step misses edges
#' whose gradient is flat at `x`, as where attention is saturated; five steps often give much better
#' circuits.
#'
#' An edge that carries the answer has a *negative* effect, since patching it lowers the score.
#'
#' In `circuit_score()`, the kept edges carry what their senders compute in that very run, and all
#' other edges carry their values from `source`. Keeping all edges gives the score of `x`, and
#' keeping none gives the score of `source`, as does any set of edges without a whole path from
#' `"input"` to `"output"`. A circuit fits the prompts that it was found on, so test it on others.
#'
#' @inheritParams patch_sweep
#' @param model A transformer, of texts or of pictures.
#' @param x The input whose score is explained.
#' @param source The input whose values the edges would carry: a row for each row of `x`, or a
#'   single one. Each text must have as many tokens as its partner. If `source` has the names of the
#'   rows, it is matched to them by name, as are `target` and a list of `positions`.
#' @param steps At how many points the gradient is taken.
#' @param positions Where the score is read, as in [patch_sweep()]. Edges span all tokens.
#' @param batch_size Rows per forward pass. Memory grows with it, and not with the rows of `x`.
#' @param edges The result of `edge_attribution()`, or your own table of `from` and `to`. In `to`, a
#'   head such as `"L9H6"` stands for all three of its receivers.
#' @param n How many edges to keep, by their absolute `effect`: one number or several. By default,
#'   all that are given.
#' @returns `edge_attribution()` gives a tibble with `from`, `to`, `effect` and its standard error
#'   over the rows, `se`. The strongest edges come first.
#'
#'   `circuit_score()` gives a tibble with `n`, the mean `score`, and `kept`: how far that is from
#'   the score of `source` (0) to that of `x` (1). `kept` can exceed 1, where edges that work
#'   against the answer are left out. `kept_se` is its standard error over the rows. [autoplot()]
#'   draws both.
#' @references Syed, Rager and Conmy (2023). Attribution patching outperforms automated circuit
#'   discovery. arXiv:2310.10348.
#'
#'   Hanna, Pezzelle and Belinkov (2024). Have faith in faithfulness. *COLM*.
#' @seealso [patch_sweep()] with `to` patches paths exactly. `vignette("circuits")`
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' x <- "The city of Rome is in"
#' source <- "The city of Paris is in"
#' edges <- edge_attribution(model, x, source, versus(" Italy", " France"))
#' autoplot(edges, n = 15)
#' circuit_score(model, x, source, versus(" Italy", " France"), edges, n = c(10, 100))
#' @export
edge_attribution <- function(model, x, source, target, steps = 1, positions = NULL, batch_size = 16,
                             progress = interactive(), max_bytes = NULL) {
  found <- call_python(
    "edge_attribution",
    model = as_model(model), x = as_input(x, model),
    source = as_source(source, x, model), target = as_target(target, x = x, by_name = TRUE),
    steps = as_count(steps), positions = as_row_positions(positions, x),
    batch_size = as_count(batch_size), progress = as_progress(progress),
    max_bytes = as_bytes(max_bytes)
  )
  types <- c(from = "character", to = "character", effect = "double", se = "double")
  table <- as_table(lapply(found$values, nan_as_na), types)
  new_result(table, "torchhooks_edges", rows = found$rows, steps = found$steps)
}

#' @rdname edge_attribution
#' @export
circuit_score <- function(model, x, source, target, edges, n = NULL, positions = NULL,
                          batch_size = 16, progress = interactive(), max_bytes = NULL) {
  ok <- is.data.frame(edges) && all(c("from", "to") %in% names(edges))
  check_that(ok, "a table with the columns `from` and `to`", edges, "edges", environment())
  check_that(is.null(n) || is_whole(n, 0), "whole numbers of edges", n, "n", environment())
  columns <- lapply(edges[c("from", "to")], function(nodes) as.list(as.character(nodes)))
  if (is.numeric(edges[["effect"]])) {
    columns$effect <- array(as.double(edges$effect))
  }
  found <- call_python(
    "circuit_score",
    model = as_model(model), x = as_input(x, model),
    source = as_source(source, x, model), target = as_target(target, x = x, by_name = TRUE),
    edges = columns, n = if (!is.null(n)) as.list(as.integer(n)),
    positions = as_row_positions(positions, x), batch_size = as_count(batch_size),
    progress = as_progress(progress), max_bytes = as_bytes(max_bytes)
  )
  types <- c(n = "integer", score = "double", kept = "double", kept_se = "double")
  new_result(
    as_table(lapply(found$values, nan_as_na), types), "torchhooks_circuit",
    score = found$score, source_score = found$source_score, rows = found$rows
  )
}

# Partners that have the names of the rows are matched to them by name.
as_source <- function(source, x, model, call = rlang::caller_env()) {
  check_that(!is_made_target(source), "an input; `target` comes after it", source, "source", call)
  names <- result_row_names(source)
  places <- stats::setNames(seq_along(names), names)
  places <- in_order_of_rows(places, result_row_names(x), "source", call)
  if (is.unsorted(places) || length(places) < length(names)) {
    is_by_row <- !rlang::is_bare_list(source) && !inherits(source, "torchhooks_words")
    check_that(is_by_row, "in the order of the rows of `x`", source, "source", call)
    other_axes <- rep(list(TRUE), max(length(dim(source)) - 1, 0))
    keep <- if (length(other_axes) > 0) list(drop = FALSE)
    source <- do.call(`[`, c(list(source, unname(places)), other_axes, keep))
  }
  as_partner(source, x, model, "source", call)
}

as_row_positions <- function(positions, x, call = rlang::caller_env()) {
  if (is.list(positions)) {
    positions <- in_order_of_rows(positions, result_row_names(x), "positions", call)
  }
  as_token_positions(positions, "positions", call)
}

edge_method <- function(x) {
  steps <- attr(x, "steps", exact = TRUE)
  how <- if (isTRUE(steps > 1)) paste("integrated in", steps, "steps") else "by the gradient at x"
  if (!is.null(steps)) paste0("estimated change in score if patched from source, ", how)
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_edges <- function(x, ...) c(NextMethod(), Effect = edge_method(x))

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_circuit <- function(x, ...) c(NextMethod(), Unedited = reference_scores(x))
