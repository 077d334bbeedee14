#' What drives a unit most?
#'
#' Lists, for each unit of a layer, the rows or the tokens in which it is largest. A store is read a
#' part at a time. Where a row has many tokens or pixels, its value is the largest among those
#' tokens or pixels; to rank by the mean, extract with a `pool`. Padding and missing values never
#' count, and of equal values the earlier comes first.
#'
#' @inheritParams rdm
#' @param layer The address of one layer.
#' @param units The units, or a dictionary's features, from 1. By default, all.
#' @param n How many rows or tokens to list for each unit.
#' @param dim The axis that holds the units, by name or number. By default the channels, the heads
#'   or the features, as [axes()] names them.
#' @param per With `"row"`, a row counts once. With `"token"`, each token, patch or pixel counts by
#'   itself, so that one row may be listed several times.
#' @param dictionary A sparse dictionary of this layer, as from [fit_dictionary()]. Its features are
#'   then the units. They are computed for a few rows at a time, so they need never be stored, and
#'   are listed only where they fire. Give vectors like those that it was fitted to, with their
#'   columns in that order: the features of a mean are not the mean of the features.
#' @param skip_first Whether to leave out each row's first token. In a transformer its vector is
#'   unlike all others, and dictionaries are usually not fitted to it.
#' @returns A tibble with `unit`, `rank`, `row`, `name` and `value`. A layer with tokens or words
#'   adds `position`, and `token` with the text there. If the rows are the words of [as_words()],
#'   `token` has the text of the word's tokens. Pictures that are ranked per token add `height` and
#'   `width`: the position in the map or on the grid of patches.
#'
#'   [autoplot()] shows the sentences with that token marked. Per token or with a dictionary, it
#'   shows passages in which every token is coloured by the unit. Photos are read from their
#'   original paths; if they have moved, or were given as pixels, give them as `input`. A ring marks
#'   where the unit peaks. Give the `model` too, so that each photo is cropped as it was for the
#'   model.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' sentences <- c("A cat sleeps.", "The dog is asleep.", "Taxes are due in May.", "It rains.")
#' neurons <- extract_activations(model, sentences, "encoder.layer.3.intermediate")
#' top <- top_rows(neurons, "encoder.layer.3.intermediate", units = 1:2, n = 3)
#' top
#' autoplot(top)
#' @export
top_rows <- function(x, layer, units = NULL, n = 9, dim = NULL, per = "row", dictionary = NULL,
                     skip_first = FALSE) {
  layer <- as_string(layer)
  found <- call_python(
    "top_rows",
    x = as_representations(x), layer = layer, units = as_indices(units), n = as_count(n),
    dim = if (!is.null(dim)) as_dimension(dim), per = as_string(per),
    dictionary = if (!is.null(dictionary)) as_dictionary(dictionary),
    skip_first = as_flag(skip_first)
  )
  has_words <- is.null(found$by) && !all(is.na(found$values$token))
  has_places <- !all(is.na(found$values$position)) && is.null(found$grid)
  types <- c(
    unit = "integer", rank = "integer", row = "integer", name = "character", value = "double",
    if (!is.null(found$by) || has_places) c(position = "integer"),
    if (has_words || !is.null(found$by) && !is.null(found$token_columns)) c(token = "character")
  )
  table <- as_table(found$values, types)
  table[types == "integer"] <- table[types == "integer"] + 1L
  if (per == "token" && !is.null(found$grid)) {
    table[c("height", "width")] <- lapply(1:2, \(axis) as.integer(found$cells[, axis]) + 1L)
  }
  # These are named by their lines, so that a table which was filtered or sorted still plots.
  by_line <- function(values) if (!is.null(values)) `rownames<-`(values, line_names(table))
  peaks <- if (!is.null(found$grid)) sweep(found$cells + 0.5, 2, unlist(found$grid), "/")
  new_result(
    table, "torchhooks_top_rows",
    layer = found$layer, rows = found$rows, by = found$by,
    context = by_line(found$context), peaks = by_line(peaks),
    unit = if (!is.null(dictionary)) "feature",
    files = if (!is.null(found$files)) list(row = found$files$row + 1, file = found$files$value),
    token_table = if (!is.null(found$token_columns)) as_token_table(found$token_columns, NULL)
  )
}

line_names <- function(lines) paste(lines$rank, lines$row, lines$value)
