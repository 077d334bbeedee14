#' A data frame for a fastai Learner
#'
#' Converts a data frame to pandas, so that fastai can make its loaders from it. Use it for every
#' table that you hand to fastai yourself. reticulate's own conversion turns an integer `NA` into
#' -2147483648 and a logical one into `TRUE`, without a warning. The functions of this package
#' convert a Learner's data frames in the same way by themselves.
#'
#' Numbers become doubles and factors become text, and `NA` is missing in every column. fastai sorts
#' the levels itself; [class_names()] gives fastai's order. To classify by a column of numbers, make
#' it a factor first. For a Learner that exists already, keep each column's type as it was in
#' training: the code `3` and the level `"3"` are different categories.
#'
#' @param x A data frame whose columns are plain vectors.
#' @returns A pandas data frame, which is a live Python object.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' as_pandas(airquality)$isna()$sum()
#' @export
as_pandas <- function(x) {
  call <- environment()
  check_that(is.data.frame(x), "a data frame", x, "x", call)
  ok <- rlang::is_dictionaryish(x) && all(vapply(x, function(v) is.atomic(v) && NCOL(v) == 1, TRUE))
  check_that(ok, "a data frame of plain vectors under distinct names", x, "x", call)
  request_packages("pandas")
  pandas_frame(x, call)
}

pandas_frame <- function(x, call) {
  column <- function(values) {
    if (is.numeric(values)) {
      numbers <- as.double(from_integer64(values))
      return(array(replace(numbers, is.na(numbers), NaN))) # NumPy warns of R's own NA
    }
    values <- if (is.logical(values)) values else enc2utf8(as.character(values))
    lapply(unname(values), function(value) if (!is.na(value)) value)
  }
  reticulate::py_call(bridge(call)$adapters$data_frame, lapply(x, column))
}
