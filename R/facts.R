#' What is known about a model
#'
#' Some analyses depend on how a model behaves. The package finds that out by *dry runs*: trials of
#' a copy of the model on a few rows. `model_facts()` shows the findings. If a fact is unknown or
#' wrong, you can state it, and your statement is then used instead.
#'
#' * `causal`: a token's values do not depend on later tokens. [surprisal()] then scores from left
#'   to right. Otherwise it masks each token in turn, and a `target` is read at the mask.
#' * `padding_leaks`: padding changes the values of real tokens. Only texts of equal length then
#'   share a batch.
#' * `mixes_rows`: a row's output depends on the rows beside it. If you state this, rows run one at
#'   a time. Arrays and pictures are otherwise batched as you ask.
#' * `random`: one input gives different outputs, even in eval mode. That gives a warning.
#' * `needs_decoder_start`: the decoder has no input, and the model does not build one. The decoder
#'   then gets its start token.
#'
#' What was found is checked at each call, and is found again if the model has changed. An unknown
#' fact is never remembered: the analysis then falls back on a safe method, warns or refuses. What
#' you state holds for this model object until you withdraw it, and is not saved or copied with it.
#'
#' @inheritParams run_model
#' @param x An input on which to try the model. By default one is made up.
#' @param value A list of `TRUE` or `FALSE`, named by fact. `NULL` as an element withdraws that
#'   fact, and `NULL` instead of the list withdraws all facts.
#' @returns A tibble with `fact`, its `value` (`NA` if it is unknown or does not apply) and the
#'   `evidence` for it.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' model_facts(model)
#'
#' model_facts(model) <- list(padding_leaks = TRUE)
#' model_facts(model)
#' model_facts(model) <- NULL
#' @export
model_facts <- function(model, x = NULL) {
  given <- if (!is.null(x)) as_input(x, model)
  found <- call_python("model_facts", model = as_model(model), x = given)
  as_table(found$values, c(fact = "character", value = "logical", evidence = "character"))
}

#' @rdname model_facts
#' @export
`model_facts<-` <- function(model, value) {
  facts <- if (!is.null(value)) as.list(value)
  is_named <- is.null(facts) || rlang::is_dictionaryish(facts)
  check_that(is_named, "a list that is named by fact", value, "value", environment())
  for (name in names(facts)) {
    is_statement <- is.null(facts[[name]]) || rlang::is_bool(facts[[name]])
    check_that(is_statement, "TRUE, FALSE or NULL", facts[[name]], name, environment())
  }
  if (is.null(facts) || length(facts) > 0) {
    call_python("set_model_facts", model = as_model(model), facts = facts)
  }
  model
}
