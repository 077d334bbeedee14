# Python counts rows, positions and heads from 0.
table_by_row <- function(found, types) {
  named <- !all(is.na(as.vector(found$values$name, "character")))
  table <- as_table(found$values, c(row = "integer", name = if (named) "character", types))
  counted <- intersect(c("row", "position", "head"), names(table))
  table[counted] <- lapply(table[counted], `+`, 1L)
  table
}

#' Where a prediction comes from
#'
#' `logit_lens()` shows what each block would predict: its output goes through the model's own final
#' norm and head, so the last block's prediction is the model's output. `logit_attribution()` splits
#' a score into what the embedding, each attention head and each MLP add to it directly.
#'
#' The contributions are computed with each normalisation layer's scale fixed at its value in the
#' forward pass. They leave out what a head does by way of later layers, which [patch_sweep()]
#' measures. A model whose score is not such a sum is refused, with the reason: Gemma 2 caps its
#' logits, and BERT has a GELU in its head.
#'
#' @inheritParams extract_activations
#' @param model A language model, with its head.
#' @param target A token by its text, such as `" Paris"` with its space, or by its id plus 1; one
#'   for all rows or one for each. `logit_attribution()` also takes [versus()]. Without one, the
#'   lens gives the `k` likeliest tokens.
#' @param k How many tokens to give for each block and position.
#' @param positions The tokens after which the prediction is read: from 1 or back from -1, as one
#'   vector for all rows or a list with one for each. For the lens, `NULL` is all of them. For
#'   `logit_attribution()` it is the last. No start token is added.
#' @returns Tibbles that begin with `row`, and `name` if the rows have names.
#'
#'   The lens has `layer`, `position`, `token`, its `probability` and `rank`, and the token that is
#'   `given` at that position. Where the scores are not numbers, `rank` is `NA`.
#'
#'   The attribution has `layer`, `head` (`NA` except for heads), `contribution` and `part`. The
#'   part `"rest"` holds the biases, so that each row's contributions add up to its score. `label`
#'   names heads and MLPs as papers do, from 0: `"L9H6"` and `"L9MLP"`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' logit_lens(model, "The Eiffel Tower is in the city of", target = " Paris")
#' autoplot(logit_lens(model, "One, two, three,", positions = NULL))
#'
#' parts <- logit_attribution(model, "Mary met John, and John thanked", versus(" Mary", " John"))
#' autoplot(parts)
#' @export
logit_lens <- function(model, x, target = NULL, k = 1, positions = -1, batch_size = 32,
                       progress = interactive(), max_bytes = NULL) {
  found <- call_python(
    "logit_lens",
    model = as_model(model), x = as_input(x, model), target = as_target(target, x = x),
    k = as_count(k), positions = as_token_positions(positions), batch_size = as_count(batch_size),
    progress = as_progress(progress), max_bytes = as_bytes(max_bytes),
    row_names = input_row_names(x)
  )
  types <- c(
    layer = "character", position = "integer", token = "character", probability = "double",
    rank = "integer", given = "character"
  )
  new_result(table_by_row(found, types), "torchhooks_lens", target = !is.null(target))
}

#' @rdname logit_lens
#' @export
logit_attribution <- function(model, x, target, positions = NULL, batch_size = 32,
                              progress = interactive(), max_bytes = NULL) {
  found <- call_python(
    "logit_attribution",
    model = as_model(model), x = as_input(x, model), target = as_target(target, x = x),
    positions = as_token_positions(positions), batch_size = as_count(batch_size),
    progress = as_progress(progress), max_bytes = as_bytes(max_bytes),
    row_names = input_row_names(x)
  )
  types <- c(layer = "character", head = "integer", contribution = "double", part = "character")
  table <- table_by_row(found, types)
  block <- unname(unlist(found$blocks)[table$layer])
  nodes <- paste0("L", block, ifelse(is.na(table$head), "MLP", paste0("H", table$head - 1)))
  table$label <- replace(nodes, is.na(block), NA)
  new_result(table, "torchhooks_contributions")
}
