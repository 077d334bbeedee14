# `x` or `y` of a comparison: a store's path, hooks, or arrays by layer with all that labels them.
as_representations <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  force(arg)
  if (is_python(x) || (is.character(x) && is.null(dim(x)))) {
    return(if (is_python(x)) x else as_path(x, arg = arg, call = call))
  }
  is_lone <- !is.list(x) || is.data.frame(x)
  layers <- if (is_lone) stats::setNames(list(x), arg) else unclass(x)
  ok <- length(layers) > 0 && rlang::is_dictionaryish(layers)
  if (!ok) {
    message <- paste0("`", arg, "` must hold one or more layers, with distinct names.")
    abort_torchhooks("argument", message, call = call)
  }
  is_result <- inherits(x, "torchhooks_activations") || !is.null(attr(x, "axes", exact = TRUE))
  if (!is_result && any(vapply(layers, holds_layers, TRUE))) {
    return(list(members = Map(as_member, layers, paste0(arg, "$", names(layers)), list(call))))
  }
  known <- lapply(attr(x, "axes", exact = TRUE)[names(layers)], first_member)
  labelled <- labels_for_python(x)
  if (!is.null(labelled)) {
    labelled$axes <- lapply(Filter(length, known), \(own) as.list(replace(own, is.na(own), "")))
  }
  one <- function(name) {
    label <- if (is_lone) arg else paste0(arg, "$", name)
    as_representation(first_member(layers[[name]]), known[[name]], label, call)
  }
  list(
    layers = lapply(stats::setNames(nm = names(layers)), one), labelled = labelled,
    skipped = as.list(attr(x, "skipped", exact = TRUE)$row - 1L)
  )
}

holds_layers <- function(x) {
  is_python(x) || (is.list(x) && !is.data.frame(x)) || (is.character(x) && is.null(dim(x)))
}

# One of several models in a list, or one layer beside them.
as_member <- function(x, arg, call) {
  is_tuple <- is.list(x) && is.null(names(x))
  if (holds_layers(x) && !is_tuple) {
    return(as_representations(x, arg, call))
  }
  if (is_tuple && length(x) > 1) {
    warning(torchhooks_warning("nested", paste0(
      "`", arg, "` holds ", length(x), " values, and stands for the first. To use them all, give ",
      "them names."
    )))
  }
  as_representation(first_member(x), NULL, arg, call)
}

# As in extraction, a nested value stands for its first array.
first_member <- function(x) {
  while (is.list(x) && !is.data.frame(x) && length(x) > 0) {
    x <- Find(Negate(is.null), x)
  }
  x
}

as_representation <- function(x, axes, arg, call) {
  if (inherits(x, "dist")) {
    labels <- attr(x, "Labels")
    return(list(
      values = array(as.double(x)), distance = as.character(attr(x, "method") %||% "given")[[1]],
      names = if (!is.null(labels)) as.list(readable_names(as.character(labels))), columns = NULL
    ))
  }
  check_that(!is.factor(x), "numbers or a `dist`; see `model.matrix()`", x, arg, call)
  row_axis <- match("row", axes, 1)
  names <- if (row_axis > 1) dimnames(x)[[row_axis]] else input_row_names(x)
  list(
    values = as_doubles(x, arg, call), distance = NULL,
    names = if (!is.null(names)) as.list(names), columns = if (row_axis == 1) column_names(x)
  )
}

column_names <- function(x) {
  is_flat <- length(dim(x)) == 2 && !(is.data.frame(x) && any(vapply(x, NCOL, 1L) > 1))
  if (is_flat && !is.null(colnames(x))) as.list(readable_names(colnames(x)))
}

# Doubles with a `dim` go as they are, so that large arrays are not copied.
as_doubles <- function(x, arg, call) {
  if (is.double(x) && is.array(x) && !is.object(x)) x else as_numbers(x, arg, call, allow = "NA")
}

# An outcome or groups: a vector, a numeric matrix, or a list with a vector for each row.
as_variable <- function(x, classes = FALSE,
                        arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  force(arg)
  if (is.null(x)) {
    return(NULL)
  }
  names <- input_row_names(x)
  about <- list(lengths = NULL, columns = column_names(x))
  if (is.data.frame(x) && ncol(x) == 1) {
    x <- x[[1]]
  } else if (is.data.frame(x)) {
    texts <- names(Filter(\(column) is.character(column) || is.factor(column), x))
    if (length(texts) > 0) {
      abort_torchhooks("input", c(
        paste0("`", arg, "` must be a vector or a table of numbers, without '", texts[[1]], "'."),
        i = "A column that says which stimulus a trial is of belongs in the row names of a matrix."
      ), call = call)
    }
  } else if (is.list(x)) {
    ok <- length(x) > 0 && all(vapply(x, \(own) is.atomic(own) && length(dim(own)) < 2, TRUE))
    check_that(ok, "a vector, a matrix, or a list of vectors", x, arg, call)
    names <- if (!is.null(names(x))) as.list(readable_names(names(x)))
    about$lengths <- as.list(unname(lengths(x)))
    x <- unlist(lapply(x, \(own) if (is.factor(own)) as.character(own) else own), use.names = FALSE)
  }
  is_class <- is.factor(x) || is.character(x) || (is.logical(x) && length(dim(x)) < 2)
  if (is.atomic(x) && (classes || is_class)) {
    labels <- as.character(from_integer64(x))
    labels[is.na(x)] <- NA
    levels <- intersect(c(levels(x), labels), labels[!is.na(labels)])
    codes <- array(as.double(match(labels, levels)), dim(x) %||% length(x))
    levels <- as.list(readable_names(levels))
    return(c(list(values = codes, levels = levels, names = names), about))
  }
  c(list(values = as_doubles(x, arg, call), levels = NULL, names = names), about)
}

# Folds, conditions, runs or stimuli. Numbers stay numbers, so that 10 comes after 9.
as_row_labels <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  as_variable(x, classes = !is.numeric(x) || inherits(x, "integer64"), arg = arg, call = call)
}
