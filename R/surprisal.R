#' How unexpected each word is
#'
#' The surprisal of each word, token or text under a language model, and the entropy of the model's
#' prediction at that point. With [as_words()], the result has the rows of your table, in its order.
#'
#' A word's surprisal is the sum over its tokens, and its entropy is that of the prediction of its
#' first token. Punctuation belongs to the word that it touches. Line breaks and extra spaces are
#' tokens too, and count towards the next word, or towards the last word at the end of a text; they
#' give a warning.
#'
#' An edit's `positions` count through the whole text, also in windows, with the start token as 1
#' and the text's last token as -1. That last token is only predicted, so editing it changes nothing
#' unless `space` is `"after"`. For [hook_patch()], extract from [as_words()], which has the start
#' token too. Patches and mean ablations are refused where a text takes several forward passes.
#' Hooks and recorders see each of those passes as a row of its own, so use [extract_activations()]
#' to get values by text.
#'
#' A text longer than the model's window is scored in windows that overlap by half, so every later
#' token has at least half a window before it.
#'
#' A masked model such as BERT gives pseudo-log-likelihood: each token is masked along with the rest
#' of its word (Kauf and Ivanova, 2023). For that, words are as the tokenizer splits them, so
#' "well-known" is three. That takes a pass for each token. The printed result and its attribute
#' `scoring` say which kind of model was detected; see [model_facts()].
#'
#' For an [as_chat()], the reply is scored, or the messages if there is no reply. For an
#' encoder-decoder, the decoder's text is scored, and must fit within the decoder's length limit.
#' Give `as_texts(x, decoder = )`, or for a table's words `list(as_texts(x), as_words(words, by))`.
#' In such a list, sounds or pictures may come first, and `as_texts()` second. An end token is never
#' scored. A word that the tokenizer cannot spell gives a warning.
#'
#' @inheritParams extract_activations
#' @param model A causal or masked language model or an encoder-decoder, with its head.
#' @param x Texts, whose words are split at spaces; [as_words()]; or [as_chat()]. Or a list with the
#'   words of each text, which are stripped of line breaks and joined by spaces.
#' @param by `"word"`, `"token"` or `"text"`.
#' @param context The most tokens that a prediction may see before it, besides the start token; in a
#'   masked model, on each side. Each later token then takes a pass of its own. By default it is the
#'   `context` given to [as_words()], if any.
#' @param base The base of the logarithm: 2 for bits, `exp(1)` for nats.
#' @param start_token Whether to begin each text with the model's start token. Without one, nothing
#'   predicts the first token, and the first word is `NA`. If you leave it out, the setting of
#'   [as_words()] applies.
#' @param space Tokenizers attach a space to the next word, so by default a word's surprisal
#'   includes that of the end of the word `"before"` it. With `"after"` it includes that of the
#'   word's own end instead, which makes the words' probabilities add up to 1 (Pimentel and Meister,
#'   2024; Oh and Schuler, 2024).
#' @param layer The address of a block, whose prediction is read through the [logit_lens()].
#' @returns A tibble in the order of the input: `row`, `name` if the texts have names, `position`
#'   within the text, `word` or `token`, `surprisal` and `entropy`. An empty text has no rows in the
#'   table.
#'
#'   With `by = "text"`, the table has `row`, any `name`, the `text` that was scored, its
#'   `surprisal`, and the number of `tokens` in that sum. Without a start token, the sum leaves out
#'   the first.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' found <- surprisal(model, "The horse raced past the barn fell.")
#' found
#' autoplot(found)
#' surprisal(model, as_words(c("The horse", "raced past the barn", "fell.")))
#' surprisal(model, c("The keys are here.", "The keys is here."), by = "text")
#' @export
surprisal <- function(model, x, by = "word", context = NULL, base = 2, start_token = TRUE,
                      space = "before", layer = NULL, batch_size = 32, progress = interactive()) {
  call <- environment()
  as_listed <- function(own) {
    check_that(is.character(own) || is.factor(own), "texts or a list of words", own, "x", call)
    check_that(!anyNA(own), "words without `NA`, or `as_words()`", own, "x", call)
    if (length(own) == 0) list() else as_strings(as.character(own), "x", call)
  }
  check_that(!is.data.frame(x), "texts, such as one column of a table", x, "x", call)
  is_list <- rlang::is_bare_list(x) || inherits(x, c("AsIs", "vctrs_list_of")) && is.list(x)
  is_list <- is_list && !any(vapply(x, inherits, TRUE, "torchhooks_input"))
  found <- call_python(
    "surprisal",
    model = as_model(model), x = if (is_list) lapply(unname(x), as_listed) else as_input(x, model),
    by = as_string(by), context = as_count(context, null = TRUE), base = as_number(base),
    start_token = if (!missing(start_token)) as_flag(start_token), space = as_string(space),
    layer = as_string(layer, null = TRUE), batch_size = as_count(batch_size),
    progress = as_progress(progress),
    row_names = if (!is_list) input_row_names(x) else if (!is.null(names(x))) as.list(names(x))
  )
  types <- c(text = "character", surprisal = "double", tokens = "integer")
  if (by != "text") {
    found$values[[by]] <- found$values$text
    types <- c(position = "integer", text = "character", surprisal = "double", entropy = "double")
    names(types)[[2]] <- by
  }
  new_result(
    table_by_row(found, types), "torchhooks_surprisal",
    base = base, scoring = found$scoring, scored = found$scored
  )
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_surprisal <- function(x, ...) {
  words <- c(
    causal = "causal, from the tokens before", masked = "masked (pseudo-log-likelihood)",
    decoder = "the decoder's text, from the input and the tokens before"
  )
  scored <- attr(x, "scored", exact = TRUE)
  c(
    NextMethod(),
    Scoring = unname(words[attr(x, "scoring", exact = TRUE)]),
    Scored = if (!is.null(scored)) paste0("the ", scored, ", without the template's tokens")
  )
}
