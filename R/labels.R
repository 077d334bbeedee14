#' The axes and tokens of a result
#'
#' `axes()` says what each dimension of a result holds. `token_table()` lists the tokens of a
#' result that was made from texts. Both work on saved results without Python.
#'
#' @section Axes:
#' The names are `row`, `channel`, `height`, `width`, `token`, `feature`, `head`, `query` and `key`.
#' They come from a layer's type, or from following the input through one trial run of a copy of the
#' model. An axis for which there is no evidence is `NA`. A plain array, such as [run_model()] gives
#' for numbers or pictures, has no such record: its first axis is taken to be the rows, and the
#' others are `NA`. The same goes for one layer's array taken out of a result.
#'
#' @param x A result, hooks, a [Recorder()], or the path of a store.
#' @returns `axes()` returns a list of character vectors named by layer, nested as the values are.
#'
#'   `token_table()` returns a tibble with a row for each token:
#'   * `row`, `position`: the text, and the token's position in it, as `positions` counts. That is
#'     also its index on a token axis, unless the model puts tokens of its own first.
#'   * `token`, `id`: its text, and the tokenizer's number for it, from 0. Where several tokens
#'     make up one character, each shows that character.
#'   * `word`: the number of its word in the text, which is split at spaces.
#'   * `start`, `end`: its first and last character, as for [substr()], with any space that is
#'     part of the token. These and `word` are `NA` for the tokens that the tokenizer adds.
#'     For a pair of texts, they count through `paste(x, pair)`.
#'   * `name`: the text's name, if the texts have names.
#'   * `role`, for [as_chat()]: whose message the token is in. It is `NA` for the template's own
#'     tokens and for those that the tokenizer adds. The text is the messages joined by spaces.
#'   * `text_id`, for [as_words()]: the text, as `by` names it. `word` is then the row of your
#'     table. In a result by word, `row` is the row of your table too, and only the words' own
#'     tokens are listed.
#'
#'   These are the tokens of the text. A decoder's layers have tokens of their own.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' found <- extract_activations(model, c(cat = "A cat purrs.", tax = "Taxes!"), "encoder")
#' axes(found)
#' token_table(found)
#' @export
axes <- function(x) {
  if (is_held_elsewhere(x)) {
    return(as_axes(call_python("axes", x = as_held(x))))
  }
  if (inherits(x, "torchhooks_cam")) {
    return(cam_axes(x))
  }
  ok <- is.array(x) || (is.list(x) && !is.data.frame(x))
  check_that(ok, "a result that holds arrays, hooks, or a store's path", x, "x", environment())
  by_layer <- if (is.array(x)) list(`(model)` = x) else unclass(x)
  attr(x, "axes", exact = TRUE) %||% rows_first(by_layer)
}

rows_first <- function(x) {
  if (is.array(x)) c("row", rep(NA, length(dim(x)) - 1)) else if (is.list(x)) lapply(x, rows_first)
}

#' @rdname axes
#' @export
token_table <- function(x) {
  if (is_held_elsewhere(x)) {
    found <- call_python("token_table", x = as_held(x))
    return(as_token_table(found$token_columns, found$row_names))
  }
  attr(x, "token_table", exact = TRUE) %||% abort_torchhooks(
    "argument",
    c(
      "`x` holds no tokens. Only what was made from texts does, and not if torchhooks 0.1 made it.",
      i = if (is.array(x)) "For one layer's array, pass the whole result or the hook instead."
    )
  )
}

is_held_elsewhere <- function(x) is_python(x) || is.character(x)

as_held <- function(x, call = rlang::caller_env()) if (is_python(x)) x else as_path(x, call = call)

as_axes <- function(axes) {
  if (is.list(axes)) lapply(axes, as_axes) else if (!is.null(axes)) as.character(axes)
}

# What R adds to Python's numbers. An end that Python leaves out is the last character here.
token_shifts <- c(row = 1L, position = 1L, id = 0L, word = 1L, start = 1L, end = 0L)
token_marks <- c("role", "text_id")

as_token_table <- function(columns, row_names) {
  from_one <- function(x, shift) replace(as.integer(x) + shift, x < 0, NA)
  numbers <- Map(from_one, columns[names(token_shifts)], token_shifts)
  table <- tibble::as_tibble(append(numbers, list(token = columns$token), after = 2))
  if (!is.null(row_names)) {
    table$name <- row_names[table$row]
  }
  marks <- intersect(token_marks, names(columns))
  table[marks] <- lapply(columns[marks], as.character)
  table
}

# Arrays by layer with their labels, which Python puts together again as a result.
as_labelled <- function(values, labels) list(.values = values, .labels = labels)

# The labels that Python needs in order to patch with a result, or to store it.
labels_for_python <- function(x) {
  table <- attr(x, "token_table", exact = TRUE)
  from_zero <- function(x, shift) array(replace(x - shift, is.na(x), -1L))
  plain <- Filter(is.character, attr(x, "axes", exact = TRUE))
  if (inherits(x, "torchhooks_activations")) {
    list(
      axes = lapply(plain, function(names) as.list(replace(names, is.na(names), ""))),
      own_tokens = as.list(attr(x, "own_tokens", exact = TRUE)),
      patch_grids = lapply(attr(x, "patch_grids", exact = TRUE), \(own) as.list(as.integer(own))),
      skipped = as.list(attr(x, "skipped", exact = TRUE)$row - 1L),
      reasons = as.list(attr(x, "skipped", exact = TRUE)$reason),
      files = as.list(attr(x, "files", exact = TRUE)),
      tokens = if (!is.null(table)) {
        numbers <- Map(from_zero, table[names(token_shifts)], token_shifts)
        texts <- table[intersect(c("token", token_marks), names(table))]
        c(numbers, lapply(texts, words_for_python))
      }
    )
  }
}

# Puts the names on whichever axis holds the rows, in an array or throughout a nested value.
with_row_names <- function(value, axes, names) {
  if (is.list(value) && identical(axes, "row") && length(value) == length(names)) {
    return(stats::setNames(value, names))
  }
  if (is.list(value) && is.list(axes) && length(value) == length(axes)) {
    value[] <- Map(with_row_names, value, axes, list(names))
    return(value)
  }
  axis <- if (is.character(axes)) match("row", axes) else NA
  if (isTRUE(dim(value)[axis] == length(names))) {
    dimnames(value) <- replace(vector("list", length(dim(value))), axis, list(names))
  }
  value
}

# The values that `for_r()` sent, with their row names.
named_values <- function(found) {
  values <- found$values
  own <- found$other_row_names
  for (layer in if (!is.null(found$row_names) || length(own) > 0) names(values)) {
    names <- if (layer %in% names(own)) own[[layer]] else found$row_names
    axes <- as_axes(found$axis_names[[layer]])
    values[layer] <- list(with_row_names(values[[layer]], axes, names))
  }
  values
}

# A plain result stays plain, unless it was made from texts. Even then it prints and compares so.
with_tokens <- function(x, found) {
  if (is.null(found$token_columns) || is.null(x)) {
    return(x)
  }
  new_result(
    x, c("torchhooks_from_text", class(x)),
    axes = as_axes(found$axis_names),
    own_tokens = if (length(found$own_tokens) > 0) found$own_tokens,
    token_table = as_token_table(found$token_columns, found$row_names)
  )
}

without_tokens <- function(x) {
  for (name in if (inherits(x, "torchhooks_from_text")) added_to_plain) attr(x, name) <- NULL
  x
}

added_to_plain <- c("class", "torchhooks_version", "axes", "own_tokens", "token_table")

#' @export
print.torchhooks_from_text <- function(x, ...) {
  print(without_tokens(x), ...)
  invisible(x)
}

#' @export
all.equal.torchhooks_from_text <- function(target, current, ...) {
  all.equal(without_tokens(target), without_tokens(current), ...)
}

#' @exportS3Method waldo::compare_proxy
compare_proxy.torchhooks_from_text <- function(x, path) {
  list(object = without_tokens(x), path = path)
}
