#' A result as a long table
#'
#' `as_tibble(x, long = TRUE)` gives a line for each number of a result, beside its labels, which
#' is the form that dplyr, ggplot2 and regression models take. Padding and other missing cells get
#' no line. It needs no Python, so it also works on saved results.
#'
#' A decoder's positions get no tokens, and in the output of [run_model()] its padding has lines.
#'
#' Results that are tables already, such as those of [surprisal()], stay as they are. Plain arrays
#' and lists ignore `long`. Those are the results of [per_sample_grads()] and [run_model()] for
#' other input than texts, and one layer's array, as in `x$layer1`; pass `x["layer1"]` instead.
#'
#' @param x Activations, attention maps, a dictionary, or a result of [layer_gradients()],
#'   [attribution()], [grad_cam()], [rdm()], [compare_layers()], [model_input()], [score_rows()]
#'   without a `target`, or [run_model()] on texts.
#' @param long Whether to give a line for each number. If not, `x` is converted as any list or
#'   array is.
#' @param ... Passed on to [tibble::as_tibble()].
#' @returns A tibble with those of these columns that apply:
#'   * `layer`, if the result has layers.
#'   * `row`, and `name` if the rows have names.
#'   * A column for each other axis, which counts from 1. It is named as [axes()] or the array's
#'     `dimnames` name that axis, or else `dim2`, `dim3` and so on. If the places along an axis have
#'     names, those are in a second column, such as `feature_name`.
#'   * For an axis of tokens or words, the `position` along it, and the `token` and its `word` as
#'     text. Words are put together from their tokens, so an uncased model's are in lower case.
#'   * For attention, `query_token` and `key_token`, and the head's `label`, such as `"L9H6"`, which
#'     counts from 0 as papers do. There is no `label` if it would not tell the heads apart, as
#'     in an encoder-decoder, or if a layer's name has several numbers.
#'   * `value`, the number itself, and for sampled Shapley values its standard error `se`.
#'
#'   Distances have a line for each pair of rows, with `row1`, `row2`, `name1` and `name2`. A
#'   comparison has the layers `x` and `y`, and their `similarity`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' found <- attribution(model, c(rome = "Rome is the capital of"), versus(" Italy", " Spain"))
#' tibble::as_tibble(found, long = TRUE)
#' @name as_tibble
NULL

#' @rdname as_tibble
#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_activations <- function(x, ..., long = FALSE) {
  if (as_flag(long)) long_layers(x, axes(x)) else NextMethod()
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_model_input <- function(x, ..., long = FALSE) {
  if (!as_flag(long)) {
    return(NextMethod())
  }
  axes <- axes(x)
  by_token <- intersect(names(axes), c("input_ids", "attention_mask", "token_type_ids"))
  axes[by_token] <- list(c("row", "token"))
  long_layers(x, axes, "input")
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_from_text <- function(x, ..., long = FALSE) {
  if (!as_flag(long)) {
    return(NextMethod())
  }
  axes <- axes(x)
  if (is.list(x)) long_layers(x, axes[["(model)"]] %||% axes) else long_array(x, axes[[1]], x)
}

as_tibble_of_array <- function(x, ..., long = FALSE) {
  if (as_flag(long)) long_array(x, axes(x)[[1]], x) else NextMethod()
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_cam <- as_tibble_of_array

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_rollout <- as_tibble_of_array

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_attribution <- function(x, ..., long = FALSE) {
  if (!as_flag(long)) {
    return(tibble::as_tibble(as.data.frame(x), ...))
  }
  long_array(x, axes(x)[[1]], x, se = attr(x, "se", exact = TRUE))
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_similarity <- function(x, ..., long = FALSE) {
  tibble::as_tibble(as.data.frame(x), ...)
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_scores <- function(x, ..., long = FALSE) {
  if (!as_flag(long)) {
    return(NextMethod())
  }
  classes <- attributes(x)[intersect(c("target", "label"), names(attributes(x)))]
  tibble::tibble(row = seq_along(x), name = names(x), !!!classes, value = as.vector(x))
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_rdm <- function(x, ..., long = FALSE) {
  if (!as_flag(long)) {
    return(NextMethod())
  }
  pairs <- function(distances) {
    earlier <- seq_len(attr(distances, "Size") - 1)
    one <- rep(earlier, rev(earlier))
    other <- sequence(rev(earlier), earlier + 1L)
    names <- attr(distances, "Labels")
    tibble::tibble(
      row1 = one, row2 = other, name1 = names[one], name2 = names[other], value = c(distances)
    )
  }
  stacked(lapply(unclass(x), pairs), "layer")
}

#' @exportS3Method tibble::as_tibble
as_tibble.torchhooks_dictionary <- function(x, ..., long = FALSE) {
  if (!as_flag(long)) {
    return(NextMethod())
  }
  axes <- list(
    encoder = c("unit", "feature"), decoder = c("feature", "unit"), encoder_bias = "feature",
    decoder_bias = "unit", threshold = "feature"
  )
  weights <- Filter(length, unclass(x)[names(axes)])
  long_layers(weights, axes[names(weights)], "weights")
}

long_layers <- function(x, axes, column = "layer") {
  flat <- function(value, own_axes, name, layer) {
    if (!is.list(value)) {
      ok <- is.numeric(value) || is.logical(value)
      return(if (ok) stats::setNames(list(long_array(value, own_axes, x, layer)), name))
    }
    inner <- if (is.null(names(value))) sprintf("[[%d]]", seq_along(value)) else names(value)
    inner <- paste0(name, if (!is.null(names(value))) "$", inner)
    own_axes <- if (is.list(own_axes)) own_axes else vector("list", length(value))
    do.call(c, unname(Map(flat, value, own_axes, inner, layer)))
  }
  axes <- lapply(names(x), function(layer) axes[[layer]])
  lines <- stacked(do.call(c, unname(Map(flat, unclass(x), axes, names(x), names(x)))), column)
  # An encoder and a decoder number their blocks alike.
  with_heads <- names(x)[vapply(axes, \(own) "head" %in% unlist(own), TRUE)]
  blocks <- unlist(lapply(unique(sub("[:#].*", "", with_heads)), block_of))
  if (anyDuplicated(blocks)) lines[names(lines) != "label"] else lines
}

# The block's number, unless the name has several, as that of a block in a stage does.
block_of <- function(layer) {
  parts <- unlist(strsplit(sub("[:#].*", "", layer), ".", fixed = TRUE))
  numbers <- grep("^[0-9]+$", parts, value = TRUE)
  if (length(numbers) == 1) numbers
}

# Tables under each other, with their names in `column`, and `NA` where one lacks a column.
stacked <- function(tables, column) {
  columns <- c(setdiff(unique(unlist(lapply(tables, names))), "value"), "value")
  filled <- function(name) {
    unlist(lapply(tables, \(own) own[[name]] %||% rep(NA, nrow(own))), use.names = FALSE)
  }
  names <- rep(as.character(names(tables)), vapply(tables, nrow, 1L))
  tibble::as_tibble(stats::setNames(c(list(names), lapply(columns, filled)), c(column, columns)))
}

# `values` is one array of `result`, which has the labels.
long_array <- function(values, axes, result, layer = NULL, se = NULL) {
  values <- as.array(values)
  shape <- dim(values)
  axes <- if (length(axes) == length(shape)) axes else rep(NA, length(shape))
  cells <- which(has_number(values, axes, result, layer))
  places <- arrayInd(cells, shape)
  row_axis <- match("row", axes)
  row <- if (!is.na(row_axis)) places[, row_axis]
  columns <- list(row = row, name = if (!is.na(row_axis)) dimnames(values)[[row_axis]][row])
  if (!is.null(row) && !any(c("token", "word", "query") %in% axes)) {
    columns <- c(columns, word_of_row(result, row))
  }
  given <- names(dimnames(values)) %||% rep("", length(shape))
  for (axis in setdiff(seq_along(shape), row_axis)) {
    name <- c(Filter(nzchar, given[[axis]]), stats::na.omit(axes[[axis]]), paste0("dim", axis))[[1]]
    name <- if (name %in% c(names(columns), "layer", "value")) paste0(name, axis) else name
    own <- axis_columns(name, places[, axis], row, dimnames(values)[[axis]], result, layer)
    names(own) <- paste0(names(own), ifelse(names(own) %in% names(columns), axis, ""))
    columns <- c(columns, own)
  }
  lines <- tibble::tibble(!!!columns, value = as.double(values[cells]), se = c(se[cells]))
  lines[do.call(order, c(if (!is.null(row)) list(row), asplit(places, 2))), ]
}

# R's `NA` is padding. A `NaN` is a number that the model gave, unless it lies past a text's end.
has_number <- function(values, axes, result, layer = NULL) {
  kept <- !is.na(values) | is.nan(values)
  tokens <- if (identical(axes[1:2], c("row", "token"))) tokens_of(result, layer)
  if (!is.null(tokens)) {
    ends <- tabulate(tokens$row, nrow(values))
    kept <- kept & slice.index(values, 2) <= ends[slice.index(values, 1)]
  }
  if (inherits(result, "torchhooks_attribution") && is.null(tokens) && "token" %in% axes) {
    kept <- !is.na(values) # a decoder's lengths are not recorded
  }
  kept
}

# The table of the tokens along a layer's axis, unless those are not the text's.
tokens_of <- function(result, layer) {
  own <- attr(result, "own_tokens", exact = TRUE)
  of_decoder <- grepl("decoder", attr(result, "layer", exact = TRUE) %||% "")
  layer <- if (inherits(result, "torchhooks_from_text")) c(layer, "(model)") else layer
  if (!of_decoder && !any(layer %in% own)) attr(result, "token_table", exact = TRUE)
}

axis_columns <- function(name, place, row, labels, result, layer) {
  in_row <- function(by_row) {
    by_row <- lapply(by_row, as.character)
    starts <- cumsum(c(0, lengths(by_row)))
    at <- ifelse(place <= lengths(by_row)[row], starts[row] + place, NA_integer_)
    unlist(by_row, use.names = FALSE)[at]
  }
  by_row <- function(x, rows) split(x, factor(rows, seq_len(max(0, row, rows))))
  tokens <- if (!is.null(row)) tokens_of(result, layer)
  if (name == "token") {
    texts <- if (!is.null(tokens)) list(token = tokens$token, word = word_texts(tokens))
    return(c(list(position = place), lapply(texts, \(text) in_row(by_row(text, tokens$row)))))
  }
  if (name == "word") {
    first <- !is.na(tokens$word) & !duplicated(cbind(tokens$row, tokens$word))
    words <- attr(result, "words", exact = TRUE) %||%
      if (!is.null(tokens)) by_row(word_texts(tokens)[first], tokens$row[first])
    return(list(position = place, word = if (!is.null(words)) in_row(words)))
  }
  texts <- if (name %in% c("query", "key") && !is.null(row)) attended(name, result, layer)
  block <- block_of(layer)
  own <- list(place, labels[place], if (!is.null(texts)) in_row(texts))
  c(
    stats::setNames(own, paste0(name, c("", "_name", "_token"))),
    if (name == "head" && length(block) > 0) list(label = sprintf("L%sH%d", block, place - 1L))
  )
}

# Each row's tokens on the queries' or the keys' side of an attention.
attended <- function(side, result, layer) {
  sides <- attr(result, "sides", exact = TRUE)
  if (is.null(sides)) {
    return(if (!is.null(tokens_of(result, layer))) attr(result, "tokens", exact = TRUE))
  }
  switch(sides[[layer %||% 1]][match(side, c("query", "key"))] %||% "other",
    text = attr(result, "tokens", exact = TRUE),
    decoder = attr(result, "decoder_tokens", exact = TRUE)
  )
}

# For each token, the text of its word. Tokens that share a character each show all of it.
word_texts <- function(tokens) {
  pieces <- sub("^##(?=.)", "", tokens$token, perl = TRUE)
  has_gap <- tokens$start > c(0, utils::head(tokens$end, -1)) + 1 & !startsWith(pieces, " ")
  pieces <- paste0(ifelse(has_gap %in% TRUE, " ", ""), pieces)
  pieces[duplicated(cbind(tokens$row, tokens$word, tokens$end))] <- ""
  word <- paste(tokens$row, tokens$word)
  texts <- trimws(vapply(split(pieces, word), paste, "", collapse = ""))
  replace(unname(texts[word]), is.na(tokens$word), NA)
}

# In a result by the words of `as_words()`, each row is a word.
word_of_row <- function(result, row) {
  tokens <- attr(result, "token_table", exact = TRUE)
  if ("text_id" %in% names(tokens) && identical(tokens$row, tokens$word)) {
    first <- match(row, tokens$row)
    list(text_id = tokens$text_id[first], word = word_texts(tokens)[first])
  }
}
