#' Take some rows or layers of a result
#'
#' `x[rows, ]` takes those rows of every layer, `x[layers]` takes some layers, and `x[rows, layers]`
#' does both. The result keeps its [axes()] and its [token_table()], in which the rows are numbered
#' anew, as a matrix's are. To know them afterwards, name the rows of the input. The other
#' axes keep their length, so padding stays in place.
#'
#' @param x Activations, gradients or attention maps.
#' @param i The rows, by number, name or a logical vector. With no comma, the layers.
#' @param j The layers, by number or name.
#' @param drop Not used, since no axis is ever dropped.
#' @returns A result like `x`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' features <- extract_activations(nn$Sequential(nn$Linear(4L, 8L), nn$ReLU()), iris[1:4])
#' features[iris$Species == "setosa", ]
#' @name subset-activations
#' @export
`[.torchhooks_activations` <- function(x, i, j, drop = FALSE) {
  has_comma <- nargs() - (!missing(drop)) > 2
  if (!has_comma) {
    return(if (missing(i)) x else take_layers(x, i, environment()))
  }
  if (!missing(j)) {
    x <- take_layers(x, j, environment())
  }
  if (missing(i)) x else take_rows(x, i, environment())
}

take_layers <- function(x, layers, call) {
  check_that(!is.factor(layers), "numbers or names, and no factor", layers, "layers", call)
  kept <- unclass(x)[layers]
  if (anyNA(names(kept)) || is.logical(layers) && length(layers) > length(x)) {
    known <- paste0("This result's layers are ", toString(names(x), width = 80), ".")
    message <- c(paste("There is no such layer.", known), i = "For rows, write `x[rows, ]`.")
    abort_torchhooks("layer", message, call = call)
  }
  labels <- attributes(x)
  labels$names <- names(kept)
  labels$axes <- labels$axes[names(kept)]
  `attributes<-`(kept, labels)
}

take_rows <- function(x, wanted, call) {
  rows <- NULL
  taken <- function(value, axes, layer) {
    if (is.list(value) && !identical(axes, "row")) {
      value[] <- Map(taken, value, if (is.list(axes)) axes else list(NULL), layer)
      return(value)
    }
    if (is.null(value)) {
      return(NULL)
    }
    axis <- match("row", axes)
    shape <- dim(value) %||% length(value)
    own <- if (!is.na(axis)) {
      row_numbers(wanted, shape[[axis]], dimnames(value)[[axis]] %||% names(value), call)
    }
    if (is.null(own) || !identical(own, rows %||% own)) {
      fault <- if (is.null(own)) "has no axis of rows" else "has other rows than the first"
      message <- paste0("Layer '", layer, "' ", fault, ". Leave it out with `x[rows, layers]`.")
      abort_torchhooks("layer", message, layer = layer, call = call)
    }
    rows <<- own
    at <- replace(rep(list(TRUE), length(shape)), axis, list(own))
    do.call(`[`, c(list(value), at, drop = FALSE))
  }
  kept <- Map(taken, unclass(x), axes(x)[names(x)], names(x))
  labels <- attributes(x)
  for (name in c("tokens", "decoder_tokens", "files", "images")) {
    labels[[name]] <- labels[[name]][rows]
  }
  labels$token_table <- lines_of_rows(labels[["token_table"]], rows)
  skipped <- lines_of_rows(labels[["skipped"]], rows)
  labels$skipped <- if (NROW(skipped) > 0) skipped
  `attributes<-`(kept, labels)
}

row_numbers <- function(wanted, count, names, call) {
  if (is.character(wanted) || is.factor(wanted)) {
    check_that(is.character(wanted), "numbers or names, and no factor", wanted, "i", call)
    unclear <- c(setdiff(wanted, names), intersect(wanted, names[duplicated(names)]))
    if (length(unclear) > 0) {
      many <- if (unclear[[1]] %in% names) "Several rows are" else "No row is"
      abort_torchhooks("argument", paste0(many, " named '", unclear[[1]], "'."), call = call)
    }
    return(match(wanted, names))
  }
  is_mask <- is.logical(wanted) && length(wanted) %in% c(1, count)
  is_number <- is.numeric(wanted) && all(abs(wanted) <= count & wanted == round(wanted))
  if (anyNA(wanted) || !(is_mask || is_number)) {
    message <- paste("Give rows from 1 to", count, "or as many logical values, without NA.")
    abort_torchhooks("argument", message, call = call)
  }
  seq_len(count)[wanted]
}

# A table's lines for some rows, in their order and under their new numbers.
lines_of_rows <- function(table, rows) {
  if (is.null(table)) {
    return(NULL)
  }
  lines <- split(seq_len(nrow(table)), factor(table$row, seq_len(max(0, rows, table$row))))[rows]
  is_by_word <- "text_id" %in% names(table) && identical(table$row, table[["word"]])
  table <- table[as.integer(unlist(lines)), ]
  table$row <- rep(seq_along(rows), lengths(lines))
  if (is_by_word) {
    table$word <- table$row
  }
  table
}
