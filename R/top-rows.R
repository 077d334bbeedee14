#' What drives a unit most?
#'
#' Lists, for each unit of a layer, the rows in which it is largest. A store is read a part at a
#' time. Where a row has many tokens or pixels, its value is the largest among them; to rank by the
#' mean, extract with a `pool`. Padding and missing values never count, and of equal values the
#' earlier row comes first.
#'
#' @inheritParams rdm
#' @param layer The address of one layer.
#' @param units The units, from 1. By default, all.
#' @param n The number of rows for each unit.
#' @param dim The axis that holds the units, by name or number. By default the channels, the heads
#'   or the features, as [axes()] names them.
#' @returns A tibble with `unit`, `rank`, `row`, `name` and `value`. A layer with tokens or words
#'   adds `position`, and `token` with the text there. If the rows are the words of [as_words()],
#'   `token` has the text of the word's tokens.
#'
#'   [autoplot()] shows the sentences with that token marked, or the photos. It reads those from
#'   where they were. If they have moved, or were pixels, give it the pictures as `input`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' sentences <- c("A cat sleeps.", "The dog is asleep.", "Taxes are due in May.", "It rains.")
#' neurons <- extract_activations(model, sentences, "encoder.layer.3.intermediate")
#' top <- top_rows(neurons, "encoder.layer.3.intermediate", units = 1:2, n = 3)
#' top
#' autoplot(top)
#' @export
top_rows <- function(x, layer, units = NULL, n = 9, dim = NULL) {
  layer <- as_string(layer)
  found <- call_python(
    "top_rows",
    x = as_representations(x), layer = layer, units = as_indices(units), n = as_count(n),
    dim = if (!is.null(dim)) as_dimension(dim)
  )
  has_words <- is.null(found$by) && !all(is.na(found$values$token))
  types <- c(
    unit = "integer", rank = "integer", row = "integer", name = "character", value = "double",
    if (!is.null(found$by)) c(position = "integer"),
    if (has_words || !is.null(found$by) && !is.null(found$token_columns)) c(token = "character")
  )
  table <- as_table(found$values, types)
  table[types == "integer"] <- table[types == "integer"] + 1L
  new_result(
    table, "torchhooks_top_rows",
    layer = found$layer, rows = found$rows, by = found$by,
    files = if (!is.null(found$files)) list(row = found$files$row + 1, file = found$files$value),
    token_table = if (!is.null(found$token_columns)) as_token_table(found$token_columns, NULL)
  )
}
