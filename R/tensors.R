#' Arithmetic on tensors
#'
#' Your hooks, pools, edits and losses are given torch tensors. R's operators, mathematical
#' functions such as `abs()`, `exp()` and `log()`, and `mean()`, `sum()`, `prod()`, `min()`,
#' `max()`, `range()`, `any()` and `all()` work on tensors, and return tensors that keep their
#' gradient. `dim()`, `nrow()` and `ncol()` give their shape, and `length()` their number of rows.
#' These functions take no further arguments, such as `na.rm`. For `if`, use `to_array()` on the
#' result.
#'
#' The other operand may be a tensor, one number, or an R array with as many dimensions. Where such
#' an array has a dimension of 1, it is repeated. Nothing is recycled: a vector beside a matrix is
#' an error, since R would lay it along the rows and torch along the columns. Combining a column of
#' `n` numbers with a vector of `n` gives `n` by `n` numbers, as in torch, with a warning. An R
#' array is moved to the tensor's device, but two tensors must be on the same one.
#'
#' For anything else use the tensor's own methods, such as `x$mean(1L)`, or [to_array()] where no
#' gradient is needed. Those methods and `[` count dimensions and indices from 0.
#'
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' x <- to_tensor(matrix(c(1, -2, 3, -4), 2))
#' mean(abs(x - 1))
#' to_array(x * matrix(c(10, 100), nrow = 1))
#' @name tensor-arithmetic
NULL

is_tensor <- function(x) inherits(x, "torch.Tensor")

#' @export
dim.torch.Tensor <- function(x) {
  if (!reticulate::py_is_null_xptr(x)) call_python("shape", x = x)
}

#' @export
Ops.torch.Tensor <- function(e1, e2) {
  operator <- get(".Generic")
  if (missing(e2)) in_python(operator)(as_summand(e1, operator)) else operate(operator, e1, e2)
}

#' @exportS3Method base::matrixOps
matrixOps.torch.Tensor <- function(x, y) operate("%*%", x, y)

in_python <- function(operator) utils::getS3method(operator, "python.builtin.object")

# R adds TRUE as 1, where torch takes it for "or".
as_summand <- function(x, operator) {
  is_logical <- operator %in% c("+", "-") && is_tensor(x) && format(x$dtype) == "torch.bool"
  if (is_logical) x$long() else x
}

operate <- function(operator, e1, e2) {
  as_operand <- function(x, like) {
    if (is_python(x) || !(is.numeric(x) || is.logical(x) || is.data.frame(x))) {
      return(x)
    }
    numbers <- as_numbers(x, "the R operand", NULL, allow = "NaN")
    if (length(numbers) == 1 && operator != "%*%") {
      return(numbers[[1]])
    }
    call_python(
      "operand",
      array = numbers, like = like, is_matrix_product = operator == "%*%",
      .live = TRUE, .call = NULL
    )
  }
  if (is_tensor(e1) && is_tensor(e2) && operator != "%*%") {
    call_python("check_operands", one = e1, other = e2, .call = NULL)
  }
  left <- as_summand(as_operand(e1, e2), operator)
  in_python(operator)(left, as_summand(as_operand(e2, e1), operator))
}

tensor_function <- function(name, x, ...) {
  if (...length() > 0) {
    message <- paste0(name, "() of a tensor takes no other arguments. Use the tensor's methods.")
    abort_torchhooks("argument", message, call = NULL)
  }
  call_python("tensor_function", name = name, x = x, .live = TRUE, .call = NULL)
}

#' @export
Math.torch.Tensor <- function(x, ...) tensor_function(get(".Generic"), x, ...)

#' @export
Summary.torch.Tensor <- function(x, ...) {
  others <- Filter(Negate(isFALSE), list(...)) # R always passes `na.rm`
  rlang::exec(tensor_function, get(".Generic"), x, !!!others)
}

#' @export
mean.torch.Tensor <- function(x, ...) tensor_function("mean", x, ...)

# R's own message on a tensor in the place of an array speaks of environments, if of anything.
explain_tensor_misuse <- function(error, given) {
  called <- if (is.call(error$call)) error$call[[1]]
  found <- if (is.name(called)) get0(as.character(called), asNamespace("stats")) else called
  home <- if (is.function(found)) environmentName(environment(found) %||% baseenv())
  is_rs_own <- isTRUE(home %in% c("base", "stats")) && inherits(error, "simpleError")
  if (is_rs_own && any(vapply(given, is_tensor, logical(1)))) {
    error$message <- paste0(
      error$message, "\nThe function is given tensors. Where R needs an array, use `to_array()` ",
      "first, or the tensor's methods; see `?\"tensor-arithmetic\"`."
    )
    stop(error)
  }
}
