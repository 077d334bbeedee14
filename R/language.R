#' How unexpected each word is
#'
#' The surprisal of each word or token of some texts under a language model, and the entropy of the
#' model's prediction at that point, as a table that joins onto reading times.
#'
#' A word's surprisal is the sum over its tokens, and its entropy is that of the prediction of its
#' first token. Punctuation belongs to the word that it touches. Line breaks and extra spaces are
#' tokens too, and count towards the next word, or the last; that gives a warning.
#'
#' An edit's `positions` count through the whole text, also in windows, with the start token as 1
#' and the text's last token as -1. That last token is only predicted, so editing it changes nothing
#' unless `space` is `"after"`. For [hook_patch()], extract from texts that begin with the start
#' token, such as `paste0("<|endoftext|>", text)` for GPT-2. Patches and mean ablations are
#' refused where a text takes several passes. Hooks and recorders see each of those passes as a row
#' of its own, so use [extract_activations()] to get values by text.
#'
#' A text longer than the model's window is scored in windows that overlap by half, so every later
#' token has at least half a window before it.
#'
#' A masked model such as BERT gives pseudo-log-likelihood: each token is masked along with the
#' rest of its word (Kauf and Ivanova, 2023). That takes a pass for each token. The printed result
#' and its attribute `scoring` say which kind of model it was found to be; see [model_facts()].
#'
#' @inheritParams extract_activations
#' @param model A causal or masked language model, with its head.
#' @param x Texts, whose words are split at spaces. Or a list with a vector for each text, whose
#'   elements are then the words; they may be regions of several words, and are joined by spaces.
#' @param by `"word"` or `"token"`.
#' @param context The most tokens that a prediction may see before it, besides the start token; in
#'   a masked model, on each side. Each later token then takes a pass of its own.
#' @param base The base of the logarithm: 2 for bits, `exp(1)` for nats.
#' @param start_token Whether to begin each text with the model's start token. Without one, nothing
#'   predicts the first token, and the first word is `NA`.
#' @param space Tokenizers attach a space to the next word, so by default a word pays for the end of
#'   the one `"before"` it. With `"after"` it pays for its own end, which makes the words'
#'   probabilities add up to 1 (Pimentel and Meister, 2024; Oh and Schuler, 2024).
#' @param layer The address of a block, whose prediction is read through the [logit_lens()].
#' @returns A tibble in the order of the input: `row`, `name` if the texts have names, `position`
#'   within the text, `word` or `token`, `surprisal` and `entropy`. An empty text has no lines.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' found <- surprisal(model, "The horse raced past the barn fell.")
#' found
#' autoplot(found)
#' surprisal(model, list(c("The horse", "raced past the barn", "fell.")))
#' @export
surprisal <- function(model, x, by = "word", context = NULL, base = 2, start_token = TRUE,
                      space = "before", layer = NULL, batch_size = 32, progress = interactive()) {
  call <- environment()
  as_words <- function(own) {
    check_that(is.character(own) || is.factor(own), "texts or a list of words", own, "x", call)
    check_that(!anyNA(own), "words without `NA`", own, "x", call)
    if (length(own) == 0) list() else as_strings(as.character(own), "x", call)
  }
  check_that(!is.data.frame(x), "texts, such as one column of a table", x, "x", call)
  is_words <- rlang::is_bare_list(x) || inherits(x, c("AsIs", "vctrs_list_of")) && is.list(x)
  found <- call_python(
    "surprisal",
    model = as_model(model), x = if (is_words) lapply(unname(x), as_words) else as_input(x, model),
    by = as_string(by), context = as_count(context, null = TRUE), base = as_number(base),
    start_token = as_flag(start_token), space = as_string(space),
    layer = as_string(layer, null = TRUE), batch_size = as_count(batch_size),
    progress = as_progress(progress),
    row_names = if (!is_words) input_row_names(x) else if (!is.null(names(x))) as.list(names(x))
  )
  found$values[[by]] <- found$values$text
  types <- c(position = "integer", text = "character", surprisal = "double", entropy = "double")
  names(types)[[2]] <- by
  table <- table_by_row(found, types)
  new_result(table, "torchhooks_surprisal", base = base, scoring = found$scoring)
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_surprisal <- function(x, ...) {
  words <- c(causal = "causal, from the tokens before", masked = "masked (pseudo-log-likelihood)")
  c(NextMethod(), Scoring = unname(words[attr(x, "scoring", exact = TRUE)]))
}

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
#' norm and head, so the last block's lines are the model's output. `logit_attribution()` splits a
#' score into what the embedding, each attention head and each MLP add to it directly.
#'
#' The parts are taken with each norm's scale held at its value in the pass. They leave out what a
#' head does by way of later layers, which [patch_sweep()] measures. A model whose score is no such
#' sum is refused, with the reason: Gemma 2 caps its logits, and BERT has a GELU in its head.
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
#'   The attribution has `layer`, `head` (`NA` but for heads), `contribution` and `part`. The part
#'   `"rest"` holds the biases, so that each row's contributions add up to its score.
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
  new_result(table_by_row(found, types), "torchhooks_contributions")
}
