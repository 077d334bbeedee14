check_that <- function(ok, wanted, x, arg, call) {
  if (!isTRUE(ok)) {
    message <- paste0("`", arg, "` must be ", wanted, ", not ", describe(x), ".")
    abort_torchhooks("argument", message, call = call)
  }
  x
}

most_levels <- 32

check_nesting <- function(x, arg, call) {
  level <- list(x)
  for (i in 0:most_levels) {
    level <- Filter(is.list, unlist(lapply(level, unclass), recursive = FALSE, use.names = FALSE))
    if (length(level) == 0) {
      return(x)
    }
  }
  message <- paste0("`", arg, "` is nested more than ", most_levels, " levels deep.")
  abort_torchhooks("input", message, call = call)
}

describe <- function(x) {
  if (is.atomic(x) && !is.object(x) && length(x) %in% 1:4) {
    return(paste(deparse(as.vector(x)), collapse = ""))
  }
  cli::ansi_strip(cli::format_inline("{.obj_type_friendly {x}}"))
}

as_flag <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  isTRUE(check_that(rlang::is_bool(x), "TRUE or FALSE", x, arg, call))
}

as_string <- function(x, null = FALSE, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (null && is.null(x)) {
    return(NULL)
  }
  check_that(is.character(x) && length(x) == 1 && !is.na(x), "one string", x, arg, call)
  enc2utf8(as.vector(x))
}

as_path <- function(x, null = FALSE, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  path <- as_string(x, null, arg, call)
  if (!is.null(path)) path.expand(path)
}

# A list, since reticulate would turn a vector of one into a scalar.
as_strings <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (is.null(x)) {
    return(NULL)
  }
  ok <- is.character(x) && length(x) > 0 && !anyNA(x)
  as.list(enc2utf8(as.vector(check_that(ok, "a character vector", x, arg, call))))
}

is_whole <- function(x, min) {
  is.numeric(x) && length(x) > 0 && !anyNA(x) &&
    all(x == trunc(x) & x >= min & abs(x) <= .Machine$integer.max)
}

as_count <- function(x, min = 1, null = FALSE,
                     arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (null && is.null(x)) {
    return(NULL)
  }
  ok <- is_whole(x, min) && length(x) == 1
  as.integer(check_that(ok, paste("a whole number of at least", min), x, arg, call))
}

as_counts <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  values <- if (is.list(x)) unlist(x) else x
  check_that(is_whole(values, 1), "whole numbers of at least 1", values, arg, call)
  as.list(as.integer(values))
}

# From R's indices to Python's.
as_index <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  as_count(x, arg = arg, call = call) - 1L
}

as_indices <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (is.null(x)) {
    return(NULL)
  }
  check_that(is_whole(x, 1), "whole numbers of at least 1", x, arg, call)
  array(as.integer(x) - 1L)
}

as_dimension <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (is.character(x)) {
    return(as_string(x, FALSE, arg, call))
  }
  ok <- is_whole(x, -64) && length(x) == 1 && x != 0
  check_that(ok, "an axis's name, or a dimension from 1 or back from -1", x, arg, call)
  as.integer(x - (x > 0))
}

# One vector for all rows, or a list with one for each.
as_token_positions <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  convert <- function(own) {
    ok <- (is.list(x) && length(own) == 0) || (is_whole(own, -Inf) && all(own != 0))
    check_that(ok, "whole numbers, from 1 or back from -1", own, arg, call)
    as.list(as.integer(own - (own > 0)))
  }
  if (is.list(x)) unname(lapply(x, convert)) else if (!is.null(x)) convert(x)
}

as_bytes <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (!is.null(x)) {
    as.double(check_that(is.numeric(x) && isTRUE(x > 0), "a positive number", x, arg, call))
  }
}

# The first argument, which may have been given as `model` instead of by fastai's name for it.
or_model <- function(first, model, arg = rlang::caller_arg(first), call = rlang::caller_env()) {
  if (is.null(model)) {
    return(first)
  }
  if (!missing(first)) {
    problem <- paste0("`model` is another name for `", arg, "`, so give only one.")
    advice <- "If you name the model, name the arguments after it too."
    abort_torchhooks("argument", c(problem, i = advice), call = call)
  }
  model
}

as_model <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  check_that(is_python(x), "a torch module or a fastai Learner", x, arg, call)
}

# A model, or a list of modules. Unnamed ones are known by their position.
as_modules <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (is_python(x)) {
    return(x)
  }
  ok <- is.list(x) && length(x) > 0 && all(vapply(x, is_python, logical(1)))
  check_that(ok, "a model or a list of modules", x, arg, call)
  given <- ifelse(rlang::have_name(x), rlang::names2(x), as.character(seq_along(x)))
  check_that(!anyDuplicated(given), "a list with distinct names", given, arg, call)
  stats::setNames(x, given)
}

check_class <- function(x, class, wanted, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  check_that(inherits(x, class), wanted, x, arg, call)
}

# One value for all layers, or a list or vector named by layer.
per_layer <- function(x, convert, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  one <- function(value) if (!is.null(value)) convert(value, arg = arg, call = call)
  if (is.function(x) || is_python(x) || inherits(x, "torchhooks_pool") || is.null(names(x))) {
    return(one(x))
  }
  check_that(rlang::is_dictionaryish(x), "named by layer throughout", x, arg, call)
  lapply(as.list(x), one)
}

as_element <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  step <- function(key) {
    if (is.character(key)) as_string(key, FALSE, arg, call) else as_index(key, arg, call)
  }
  if (!is.null(x)) lapply(unname(as.list(x)), step)
}

as_number <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  as.double(check_that(is.numeric(x) && isTRUE(is.finite(x)), "one number", x, arg, call))
}
