# `by` for Python, with the names of its groups. Those go as their numbers, from 1.
as_groups <- function(by, x, model, call = rlang::caller_env()) {
  shape <- if (!is_python(x)) dim(x)
  if (is.null(by) || rlang::is_string(by) && is.null(names(by))) {
    axis <- match(by %||% NA, names(dimnames(x))[-1]) + 1
    if (is.null(shape) || is.na(axis)) {
      return(list(by = by))
    }
    places <- slice.index(array(0, shape[-1]), axis - 1)
    names <- dimnames(x)[[axis]] %||% seq_len(shape[[axis]])
    return(list(by = places + 0, names = names, axis = by))
  }
  expected <- "\"word\", an axis's name, or a group for each element of a row"
  check_that(is.atomic(by) && !all(is.na(by)), expected, by, "by", call)
  names <- if (is.character(by)) unique(by[!is.na(by)]) else levels(factor(by))
  numbers <- array(as.double(match(as.character(by), names)), dim(by) %||% length(by))
  if (length(dim(by)) > 1 && length(dim(by)) == length(shape) - 1) {
    numbers <- in_order_of_axes(`dimnames<-`(numbers, dimnames(by)), dimnames(x)[-1], "by", call)
  }
  own <- if (length(dim(by)) < 2) names(by)
  list(by = by_column(numbers, own, x, is_learner(model), call), names = names)
}

# A Learner picks its own columns by name. Otherwise names are those of the one axis that has them.
by_column <- function(numbers, own, x, is_for_learner, call) {
  if (is_for_learner && is.data.frame(x) && (!is.null(own) || length(numbers) == ncol(x))) {
    return(as.list(stats::setNames(c(numbers), own %||% names(x))))
  }
  named <- if (!is.null(own) && !is_python(x)) Filter(length, dimnames(x)[-1])
  wanted <- Find(function(names) any(names %in% own), named) %||% unlist(named[1])
  if (is.null(wanted)) {
    return(numbers)
  }
  if (!all(wanted %in% own) || anyDuplicated(own)) {
    name <- c(setdiff(wanted, own), own[duplicated(own)])[[1]]
    message <- paste0("`by` has names, and must then have one group for '", name, "'.")
    abort_torchhooks("argument", message, call = call)
  }
  array(numbers[match(wanted, own)])
}

# Sorts each axis of an array that has names as those in `wanted`, where that has any.
in_order_of_axes <- function(values, wanted, arg, call) {
  places <- function(axis) {
    own <- dimnames(values)[[axis]]
    names <- if (axis <= length(wanted)) wanted[[axis]]
    if (is.null(own) || is.null(names) || identical(own, names)) {
      return(TRUE)
    }
    if (!setequal(own, names) || anyDuplicated(own)) {
      name <- c(setdiff(names, own), setdiff(own, names), own[duplicated(own)])[[1]]
      message <- paste0("`", arg, "` and `x` differ in their names, such as '", name, "'.")
      abort_torchhooks("argument", message, call = call)
    }
    match(names, own)
  }
  at <- lapply(seq_along(dim(values)), places)
  if (all(vapply(at, isTRUE, TRUE))) values else do.call(`[`, c(list(values), at, drop = FALSE))
}

# The names of the cells of `x`, for an array that has rows of its own and the same other axes.
cell_dimnames <- function(x, like) {
  if (!is_python(x) && length(dim(x)) == length(dim(like))) c(list(NULL), dimnames(x)[-1])
}

group_names <- function(found, x, groups) {
  if (!is.null(groups$names)) {
    return(as.character(groups$names[as.integer(found$columns)]))
  }
  if (!is.null(found$words)) {
    return(if (length(found$words) == 1) found$words[[1]])
  }
  axis <- match(as_axes(found$axis_names)[[1]][[2]], as_axes(found$cell_axes))
  is_of_x <- found$kind != "layer" && identical(dim(x), dim(found$groups))
  found$columns %||% if (is_of_x) dimnames(x)[[axis]]
}

# The words of a result by word, laid out as a table of tokens is.
word_lines <- function(x) {
  words <- attr(x, "words", exact = TRUE)
  data.frame(
    row = rep(seq_along(words), lengths(words)), position = sequence(lengths(words)),
    token = as.character(unlist(words))
  )
}
