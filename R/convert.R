#' Convert between tensors and R arrays
#'
#' Both directions copy, so a later change on one side never reaches the other. `dim(a)` is the
#' tensor's shape, and `a[i, j]` is `t[i - 1, j - 1]`.
#'
#' @param x For `to_array()`, a tensor of any type, layout and device, or a list or model output
#'   that holds tensors. For `to_tensor()`, a numeric or logical vector, matrix or array, a numeric
#'   data frame, or a factor, which gives its 0-based codes. `NA` is an error; `NaN` is not.
#' @param dtype A torch type or its name, such as `"float64"` or `"long"`. By default doubles
#'   become `float32`, integers `int64` and logicals `bool`. A type that would cut off a fraction
#'   or overflow is an error.
#' @returns `to_array()` returns a double, logical or complex array, or a list of those.
#'   `to_tensor()` returns a contiguous tensor on the CPU.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' tensor <- to_tensor(matrix(1:6, 2), dtype = "float32")
#' to_array(tensor * 2)
#' @export
to_array <- function(x) {
  check_that(is_python(x) || is.list(x), "a tensor", x, "x", environment())
  as_data(x)
}

#' @rdname to_array
#' @export
to_tensor <- function(x, dtype = NULL) {
  numbers <- if (is_python(x)) x else as_numbers(x, "x", environment(), allow = "NaN")
  dtype <- if (is_python(dtype)) dtype else as_string(dtype, null = TRUE)
  call_python("to_tensor", x = numbers, dtype = dtype, .live = TRUE)
}

as_data <- function(x, call = rlang::caller_env()) {
  if (is_python(x)) {
    return(call_python("as_data", value = x, .call = call))
  }
  if (rlang::is_bare_list(x)) lapply(check_nesting(x, "x", call), as_data, call = call) else x
}

# Builds a result from what `Parcel.pack()` sent.
unpack <- function(packed) {
  if (packed[[3]]) {
    gc(verbose = FALSE)
  }
  fill <- if (!is.null(packed[[2]])) reticulate::py_get_attr(packed[[2]], "fill")
  decode <- function(node) {
    switch(node[[1]],
      value = node[[2]],
      list = stats::setNames(lapply(node[[2]], decode), unlist(node[[3]])),
      array = fetch_array(fill, node[[2]], node[[3]], as.double(unlist(node[[4]]))),
      shape = as.integer(unlist(node[[2]])),
      column = decode_column(unlist(node[[2]]), unlist(node[[3]])),
      boxed = if (node[[3]]) node[[2]]$value else as_data(node[[2]]$value)
    )
  }
  decode(packed[[1]])
}

# Python writes straight into the new vector, which nothing else can have seen yet.
fetch_array <- function(fill, index, type, shape) {
  if (any(shape > .Machine$integer.max)) {
    abort_torchhooks("size", "R cannot hold an array with a dimension beyond 2^31 - 1.")
  }
  values <- vector(type, prod(shape))
  dim(values) <- if (length(shape) > 0) shape else 1
  reticulate::py_call(fill, index, values)
  if (length(shape) > 0) values else values[[1]]
}

decode_column <- function(values, present) {
  column <- rep(NA, length(present))
  column[present] <- values
  column
}

# Columns from Python as a tibble. `types` is needed as an empty or missing column has none.
as_table <- function(columns, types) {
  typed <- Map(as.vector, columns[names(types)], types)
  tibble::as_tibble(typed)
}

# Raise the version when a result's structure changes, and keep reading the old one.
new_result <- function(x, class, ...) {
  added <- list(class = c(class, oldClass(x)), torchhooks_version = 1L, ...)
  for (name in names(added)) {
    attr(x, name) <- added[[name]] # structure() would make a table's row names explicit
  }
  x
}
