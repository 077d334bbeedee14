#' An array whose rows do not come first
#'
#' Some models take `[time, row, feature]`, as torch's recurrent and attention layers do unless they
#' were made with `batch_first`. `as_rows()` says which dimension holds the rows, so that batches
#' are cut along that one. The model gets the array in the order that you gave.
#'
#' Results by row, such as those of [extract_activations()], [layer_gradients()] and
#' [attribution()], have the rows first. [run_model()], [hook_outputs()] and your own hook, target
#' and loss functions see the model's order.
#'
#' Without `as_rows()`, a trial run detects a model that takes its rows along a later dimension.
#' Such an input can then run only as a single batch: several batches, shuffling, and analyses that
#' take rows apart are refused.
#'
#' @param x A numeric array or a tensor. The names of dimension `dim` name the rows.
#' @param dim The dimension that holds the rows.
#' @returns A list with an element for each row, which has `length()` and `names()`, keeps `dim`
#'   through `[`, `c()` and `rep()`, and survives [saveRDS()]. It can be the `x` of any function, or
#'   one member of a list that is given as `x`. It can also be such an input's `y`, `source` or
#'   `baseline`.
#' @examples
#' trials <- as_rows(array(rnorm(64 * 5 * 4), c(64, 5, 4)))
#' trials
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' lstm <- reticulate::import("torch.nn")$LSTM(4L, 8L)
#' extract_activations(lstm, trials, batch_size = 2)
#' @export
as_rows <- function(x, dim = 2) {
  call <- environment()
  dim <- as_count(dim)
  x <- if (is_python(x)) as_data(x, call) else x
  check_that(is.array(x) || is.data.frame(x), "an array", x, "x", call)
  x <- as_numbers(x, "x", call)
  rank <- length(base::dim(x))
  check_that(dim <= rank, paste("at most", rank, "for this `x`"), dim, "dim", call)
  check_that(length(x) > 0, "an array with numbers in it", x, "x", call)
  names <- dimnames(x)[[dim]]
  rows <- if (rank == 1) as.list(x) else c(asplit(unname(x), dim))
  names(rows) <- if (!is.null(names)) readable_names(names)
  new_input(rows, "rows", list(dim = dim))
}

rows_for_python <- function(x, call) {
  rows <- unclass(x)[seq_along(x)]
  check_that(length(rows) > 0, "an input with rows", x, "x", call)
  shapes <- unique(lapply(rows, dim))
  if (length(shapes) > 1) {
    abort_torchhooks("input", "Rows of unequal length must be padded first.", call = call)
  }
  call_python(
    "described_rows",
    rows_last = array(unlist(rows, use.names = FALSE), c(shapes[[1]], length(rows))),
    dim = attr(x, "settings")$dim - 1L, names = if (!is.null(names(x))) as.list(names(x)),
    .live = TRUE, .call = call
  )
}
