#' A table's words as input
#'
#' Describes a column of words as the texts that they make up. [surprisal()], and
#' [extract_activations()] with a pool by word, then give a row for each word, **in the order of
#' `x`**, so that the result can be bound to your table. Texts may be of any length, and
#' interleaved.
#'
#' Any other function gives a row for each text, in the order in which they first appear, and cuts a
#' text that is too long, with a warning. [token_table()] has each token's row of your table as
#' `word`, and its text as `text_id`.
#'
#' @section Words and tokens:
#' Stray spaces around a word are dropped, and line breaks are kept. For the word after a line
#' break, set `space` to `FALSE`. A word that is `NA` or empty is left out of its text and gets
#' `NA`, with a warning. Beware that `read.csv()` takes the word "NA" for a missing one, unless you
#' set `na.strings`.
#'
#' A token that reaches across two words counts for the first, with a warning, and a word that is
#' left without a token gets `NA`. GPT-2 does that with "didn" in the Treebank's *did n't*.
#' Where the space before a word is a token by itself, as before SmolLM2's digits, it is that word's
#' first token, which is all that `"word_first"` takes.
#'
#' @section Long texts:
#' A text that is too long for the model runs in windows that overlap by half, each with the start
#' token, which never counts as part of a word. In a causal model, a token's features come from the
#' pass that predicts the next token, so it has at least half a window before it. In any other model
#' they come from the window in which it is nearest to the middle.
#'
#' @param x The words, or regions of several words, as a character vector or a factor. Or a list
#'   with the words of each text.
#' @param by For each word, the name or number of its text. A data frame names it by several
#'   columns. By default, all words are one text.
#' @param space Whether a space comes before each word: one logical value, or one for each word. It
#'   is ignored for the first word of a text. Use `FALSE` for punctuation, clitics, and Chinese or
#'   Japanese.
#' @param context The most tokens that the model may see, besides the start token. With
#'   `context = 5`, a causal model predicts each token from the 5 before it, and a token's features
#'   come from itself and the 4 before it. Any other model sees 5 tokens on each side. Each token
#'   takes a pass of its own.
#' @param start_token Whether a causal model gets its start token before each text.
#' @returns A vector with an element for each word, which keeps its texts and settings through `[`
#'   and `c()`, and survives [saveRDS()]. Words that `c()` joins are one text if they have the same
#'   `by`, or none.
#' @examples
#' corpus <- data.frame(
#'   word = c("I", "liked", "it", ".", "Dogs", "bark", "."), text = rep(c("a", "b"), 4:3)
#' )
#' words <- as_words(corpus$word, by = corpus$text, space = corpus$word != ".")
#' words
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' corpus$surprisal <- surprisal(model, words)$surprisal
#' extract_activations(model, words, "transformer.h.3", pool = "word_mean")
#' @export
as_words <- function(x, by = NULL, space = TRUE, context = NULL, start_token = TRUE) {
  call <- environment()
  check_that(!inherits(x, "torchhooks_input"), "a column of words", x, "x", call)
  if (is.list(x) && !is.data.frame(x)) {
    ok <- length(x) > 0 && all(lengths(x) > 0) && all(vapply(x, is.atomic, TRUE))
    check_that(ok, "a list with some words for each text", x, "x", call)
    check_that(is.null(by), "`NULL` if `x` has the words of each text", by, "by", call)
    by <- rep(make.unique(ifelse(rlang::have_name(x), names(x), paste(seq_along(x)))), lengths(x))
    x <- unlist(lapply(x, as_cells, "x", call), use.names = FALSE)
  }
  words <- stats::setNames(as_cells(x, "x", call), if (!is.null(names(x))) readable_names(names(x)))
  space <- unlist(space, use.names = FALSE)
  ok <- is.logical(space) || (is.numeric(space) && all(space %in% c(0, 1, NA)))
  check_that(ok, "TRUE or FALSE, for all words or for each", space, "space", call)
  columns <- list(by = if (!is.null(by)) as_text_ids(by, call), space = as.logical(space))
  columns <- Filter(Negate(is.null), columns)
  for (arg in names(columns)) {
    own <- columns[[arg]]
    wanted <- paste("one value, or one for each of the", length(words), "words")
    check_that(length(own) %in% c(1, length(words)), wanted, own, arg, call)
    if (anyNA(own)) {
      message <- paste0("`", arg, "` is missing for word ", which(is.na(own))[[1]], ".")
      abort_torchhooks("input", message, call = call)
    }
  }
  settings <- list(context = as_count(context, null = TRUE), start_token = as_flag(start_token))
  new_input(words, "words", settings, lapply(columns, rep_len, length(words)))
}

#' @export
`[<-.torchhooks_words` <- function(x, i, value) {
  if (inherits(value, "torchhooks_input")) {
    return(NextMethod())
  }
  words <- replace(unclass(x)[seq_along(x)], i, as_cells(value, "value", environment()))
  check_that(length(words) == length(x), "words that the input has", i, "i", environment())
  new_input(words, "words", attr(x, "settings"), attr(x, "by_row"))
}

# A column as text, in which `NA` stays missing and 100000 does not become "1e+05".
as_cells <- function(x, arg, call) {
  ok <- is.atomic(x) && length(x) > 0 && NCOL(x) == 1
  check_that(ok, "one column, such as `table$word`", x, arg, call)
  cells <- as.character(x)
  if (is.double(x) && !is.object(x)) {
    cells <- ifelse(x == round(x), sprintf("%.0f", x), cells)
  }
  replace(unlist(as_text(replace(cells, is.na(x), ""), arg, call)), is.na(x), NA)
}

as_text_ids <- function(by, call) {
  columns <- lapply(if (is.list(by)) by else list(by), as_cells, "by", call)
  ok <- length(unique(lengths(columns))) == 1
  check_that(ok, "a column, or a data frame of several", by, "by", call)
  columns <- unname(lapply(columns, trimws))
  ids <- do.call(paste, c(columns, sep = "/"))
  is_missing <- Reduce(`|`, lapply(columns, function(column) is.na(column) | column == ""))
  ok <- length(unique(ids)) == sum(!duplicated(list2DF(columns)))
  check_that(ok, "columns whose values stay distinct when joined by '/'", by, "by", call)
  replace(ids, is_missing, NA)
}

#' Chats as input
#'
#' Describes conversations, which a model gets in its own chat template, with that template's start
#' token and no other. A chat that does not end with the assistant's turn ends with the template's
#' cue for that turn, so that [generate_text()] answers it and [target_log_prob()] scores an answer.
#'
#' [surprisal()] scores the `reply` alone, or, if there is no reply, all the messages. It never
#' scores the template's own tokens, such as those that close a turn. Other functions run the whole
#' chat with those tokens, so its last position is the template's. In [token_table()], `role` says
#' whose message a token is in, and is `NA` for the template's own. [attribution()] holds the
#' template's tokens fixed, unless the `baseline` is another chat.
#'
#' A model without a template is refused, and so is a chat that is too long for the model, except by
#' [surprisal()].
#'
#' @param x The user's message for each row. Or a list of chats, each a data frame with the columns
#'   `role` and `content`; one such data frame is one chat.
#' @param system The system prompt. Without one, the template may put in its own.
#' @param reply The assistant's answer. A single text is recycled to all rows, as it is for `system`
#'   and `x`. Texts that have the names of `x` are matched by name.
#' @returns A list with an element for each row. It has `length()` and `names()`, keeps its prompts
#'   and replies through `[`, `c()` and `rep()`, and survives [saveRDS()].
#' @examples
#' chats <- as_chat("How was your day?", reply = c(fitting = "It was great.", odd = "Blue."))
#' chats
#' turns <- data.frame(role = c("user", "assistant", "user"), content = c("Hi.", "Hello!", "Why?"))
#' as_chat(turns, system = "Be brief.")
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' surprisal(load_model("HuggingFaceTB/SmolLM2-135M-Instruct"), chats, by = "text")
#' @export
as_chat <- function(x, system = NULL, reply = NULL) {
  call <- environment()
  if (inherits(x, "torchhooks_chats")) {
    system <- system %||% attr(x, "by_row")$system
    reply <- reply %||% attr(x, "by_row")$reply
    x <- unclass(x)[seq_along(x)]
  }
  chats <- if (is.data.frame(x)) list(x) else x
  if (is_strings(chats)) {
    as_message <- function(text) list2DF(list(role = "user", content = text))
    chats <- lapply(as_strings_named(chats, "x", call), as_message)
  }
  ok <- is.list(chats) && length(chats) > 0 && all(vapply(chats, is_turns, TRUE))
  check_that(ok, "texts, or data frames with the columns `role` and `content`", x, "x", call)
  given <- Filter(Negate(is.null), list(system = system, reply = reply))
  columns <- c(
    list(x = lapply(chats, as_turns, call)), Map(as_strings_named, given, names(given), list(call))
  )
  for (arg in if (length(chats) > 1) names(given)) {
    columns[[arg]] <- in_order_of_rows(columns[[arg]], names(chats), arg, call)
  }
  columns <- recycled(columns, call)
  new_input(columns$x, "chats", list(), columns[-1])
}

is_turns <- function(x) is.data.frame(x) && nrow(x) > 0 && all(c("role", "content") %in% names(x))

as_turns <- function(x, call) {
  fields <- c(role = "role", content = "content")
  list2DF(lapply(fields, function(field) unlist(as_text(x[[field]], field, call))))
}

# Python's form of the rows of words and chats.
words_for_python <- function(words) replace(as.list(words), is.na(words), list(NULL))

chats_for_python <- function(chats) {
  lapply(chats, function(turns) unname(Map(list, role = turns$role, content = turns$content)))
}
