#' Generate text, and steer it
#'
#' `generate_text()` continues each prompt, or has an encoder-decoder answer it, through the model's
#' own `generate`. `hook_steer()` adds a vector to what layers give, in any run or generation.
#'
#' With greedy decoding, a batch gives what each prompt gives alone. During a generation:
#' * A [Recorder()] gives `[row, token, feature]` for the prompt and then the new tokens, which
#'   [token_table()] lists. The last new token is left out if it never entered the model. Whisper's
#'   prompt is its four special tokens. Beam search cannot be recorded.
#' * An edit's `positions` count through the whole text. Negative ones count back from the end of
#'   the prompt.
#' * [hook_patch()] acts on the prompt alone.
#'
#' With options such as `prompt_lookup_num_tokens` or `guidance_scale`, the model's passes do not
#' add up to one text for each row. Recorders, patches and `positions` are then refused. Options
#' that would count a prompt's padding, such as `min_length`, make prompts of unequal length run in
#' separate batches.
#'
#' @inheritParams extract_activations
#' @inheritParams hook_edit
#' @param x Prompts, or another input that the model takes, such as sounds for Whisper.
#' @param max_tokens The most new tokens for each row.
#' @param temperature At 0 the likeliest token is taken, unless you give `num_beams`. Above that,
#'   tokens are drawn with the model's own settings for `top_k` and the like, and [set_seed()] makes
#'   that repeatable.
#' @param chat Whether each prompt is a user's message, to be put into the model's chat template.
#'   For a system prompt or several turns, give [as_chat()] as `x`.
#' @param ... Options for transformers' `generate`, such as `top_p = 0.9` or `num_beams = 4`. Token
#'   ids among them are the tokenizer's own, from 0. A text keeps the `stop_strings` that ended it,
#'   but not its `eos_token_id`. Under hooks, a cache of fixed size is replaced by a growing one.
#' @param vector A number for each feature or channel, or a matrix with a row for each row of the
#'   input. For `:heads` it is `[head, feature]`. A list named by layer gives each layer its own
#'   vector.
#' @param scale What to multiply `vector` by.
#' @returns `generate_text()` returns the new text of each row, named as the rows are.
#'   `hook_steer()` returns a live hook, which works with [with_hooks()] and its relatives.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' generate_text(model, c("Once upon a time", "The food was"), max_tokens = 8)
#'
#' layer <- "transformer.h.3"
#' ends <- extract_activations(model, c("I love it", "I hate it"), layer, "last_token")[[layer]]
#' steer <- hook_steer(model, layer, ends[2, ] - ends[1, ], scale = 2)
#' with_hooks(steer, generate_text(model, "The food was", max_tokens = 8))
#' @export
generate_text <- function(model, x, max_tokens = 20, temperature = 0, chat = FALSE, ...,
                          batch_size = 32, progress = interactive()) {
  options <- rlang::list2(...)
  ok <- length(options) == 0 || rlang::is_dictionaryish(options)
  check_that(ok, "named options", options, "...", environment())
  counts <- grepl("^num_|_(k|tokens|length|size|id)$", rlang::names2(options)) &
    vapply(options, is_whole, TRUE, min = 0)
  options[counts] <- lapply(options[counts], as.integer) # transformers refuses 40.0
  found <- call_python(
    "generate_text",
    model = as_model(model), x = as_input(x, model), max_tokens = as_count(max_tokens),
    temperature = as_number(temperature), chat = as_flag(chat), batch_size = as_count(batch_size),
    progress = as_progress(progress), row_names = input_row_names(x), !!!options
  )
  stats::setNames(as.character(found$values$text), found$row_names)
}

#' @rdname generate_text
#' @export
hook_steer <- function(model, layers, vector, scale = 1, positions = NULL, element = NULL) {
  call <- environment()
  convert <- function(own) if (is_python(own)) own else as_numbers(own, "vector", call)
  by_layer <- is.list(vector) && !is.data.frame(vector)
  ok <- !by_layer || rlang::is_dictionaryish(vector)
  check_that(ok, "numbers, or a list named by layer", vector, "vector", call)
  new_watcher(call_python(
    "hook_steer",
    model = as_model(model), layers = as_strings(layers),
    vector = if (by_layer) lapply(vector, convert) else convert(vector), scale = as_number(scale),
    positions = as_token_positions(positions), element = as_element(element), .live = TRUE
  ))
}
