#' Read what hooks or a recorder hold
#'
#' Layers that gave nothing are left out, with a warning that says why. It is an error if no layer
#' gave anything.
#'
#' @param x A `Hook`, `Hooks` or a [Recorder()]. For `as.data.frame()`, their activations.
#' @param row.names,optional,... Not used.
#' @returns For a `Hook` whose layer ran once, its array. Otherwise a list of arrays named by
#'   layer, in call order, where a layer called several times gives `name#1`, `name#2` and so on.
#'   Nested outputs are nested lists, in which objects that are not data, such as a transformer's
#'   cache, are `NULL`. The list prints as a summary, and works with [axes()], [token_table()]
#'   and [autoplot()]. Arrays have the row names of the input that this package ran.
#'   [`x[rows, ]`][subset-activations] takes some rows of every layer, and
#'   [`as_tibble(x, long = TRUE)`][as_tibble] gives a table with all labels.
#'
#'   `as.data.frame()` gives a long table with the columns `layer`, `row`, `name` (if the rows
#'   have names), `unit` and `value`. For arrays of more than two dimensions, `unit` counts through
#'   a row in R's order, and the columns `dim2`, `dim3` and so on give the position.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 3L), nn$ReLU())
#'
#' hooks <- hook_outputs(model)
#' output <- with_hooks(hooks, run_model(model, iris[1:4]))
#' activations(hooks)
#' head(as.data.frame(activations(hooks)))
#' @export
activations <- function(x) {
  check_that(is_python(x), "hooks or a Recorder", x, "x", environment())
  found <- call_python("activations", x = x)
  by_row <- if (inherits(x, "torchhooks_recorder")) !attr(x, "reduces") else is_hooks(x)
  if (by_row) {
    return(as_activations(found))
  }
  values <- named_values(found)
  if (isTRUE(found$lone)) values[[1]] else values
}

as_activations <- function(found) {
  table <- if (!is.null(found$token_columns)) as_token_table(found$token_columns, found$row_names)
  by_text <- if (found$tokens) split(table$token, factor(table$row, 1:max(table$row)))
  new_result(
    named_values(found), c("torchhooks_activations", "list"),
    tokens = unname(by_text), axes = as_axes(found$axis_names), token_table = table,
    own_tokens = if (length(found$own_tokens) > 0) found$own_tokens, files = found$files,
    patch_grids = if (length(found$patch_grids) > 0) found$patch_grids,
    skipped = if (length(found$skipped) > 0) as_skipped(found$skipped, found$row_names)
  )
}

as_skipped <- function(skipped, row_names) {
  rows <- as.integer(skipped$row) + 1L
  tibble::tibble(row = rows, name = row_names[rows], reason = skipped$value)
}

# `$` on a list matches partially, and `layer1` must never stand in for `layer1.0`.
#' @export
`$.torchhooks_activations` <- function(x, name) x[[name]]

# Equal numbers are equal results, wherever their files lie and whatever their model is called.
without_sources <- function(x) `attr<-`(`attr<-`(x, "files", NULL), "made_by", NULL)

#' @export
all.equal.torchhooks_activations <- function(target, current, ...) {
  all.equal.list(without_sources(target), without_sources(current), ...)
}

#' @exportS3Method waldo::compare_proxy
compare_proxy.torchhooks_activations <- function(x, path) {
  list(object = without_sources(x), path = path)
}

# Every array, with nested ones named as they would be reached.
flat_arrays <- function(x, prefix = NULL) {
  if (!is.list(x)) {
    return(if (is.numeric(x) || is.logical(x)) stats::setNames(list(as.array(x)), prefix))
  }
  labels <- if (is.null(names(x))) {
    paste0(prefix, "[[", seq_along(x), "]]")
  } else {
    paste0(prefix, if (!is.null(prefix)) "$", names(x))
  }
  do.call(c, unname(Map(flat_arrays, unclass(x), labels[seq_along(x)])))
}

#' @export
print.torchhooks_activations <- function(x, ...) {
  arrays <- flat_arrays(x)
  size <- bytes_text(8 * sum(lengths(arrays)))
  writeLines(c(
    paste0("<activations> ", length(x), " layer", if (length(x) != 1) "s", ", ", size),
    listing_lines(names(arrays), vapply(arrays, function(a) shape_text(dim(a)), "")),
    if (!is.null(attr(x, "skipped"))) {
      has_words <- "text_id" %in% names(attr(x, "token_table"))
      noun <- if (has_words) "Missing words" else "Unreadable rows"
      paste0(noun, ": ", nrow(attr(x, "skipped")), '. See attr(x, "skipped").')
    }
  ))
  invisible(x)
}

#' @rdname activations
#' @export
as.data.frame.torchhooks_activations <- function(x, row.names = NULL, optional = FALSE, ...) {
  arrays <- flat_arrays(x)
  rank <- max(lengths(lapply(arrays, dim)))
  named <- any(vapply(arrays, function(values) !is.null(rownames(values)), logical(1)))
  long <- function(values, layer) {
    row <- rep_len(seq_len(nrow(values)), length(values))
    columns <- list(layer = rep(layer, length(values)), row = row)
    columns$name <- if (named) as.character(rownames(values))[row]
    columns$unit <- rep(seq_len(length(values) / nrow(values)), each = nrow(values))
    for (axis in if (rank > 2) 2:rank) {
      place <- if (axis <= length(dim(values))) slice.index(values, axis) else NA_integer_
      columns[[paste0("dim", axis)]] <- rep_len(as.vector(place), length(values))
    }
    c(columns, list(value = as.double(values)))
  }
  parts <- unname(Map(long, arrays, names(arrays)))
  list2DF(do.call(Map, c(list(c), parts)))
}
