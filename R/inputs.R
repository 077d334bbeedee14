# An input `x` in the form that reticulate converts without surprises.
as_input <- function(x, model = NULL, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (is_python(x)) {
    return(x)
  }
  if (inherits(x, "torchhooks_input")) {
    return(described_for_python(x, call))
  }
  if (is.data.frame(x) && is_learner(model)) {
    return(pandas_frame(x, call))
  }
  if ((is.character(x) || (is.factor(x) && takes_text(model))) && length(dim(x)) < 2) {
    return(as_text(x, arg, call))
  }
  if (is.list(x) && !is.data.frame(x)) {
    return(as_arguments(x, arg, call))
  }
  as_numbers(x, arg, call)
}

is_learner <- function(model) inherits(model, "fastai.learner.Learner")

# For these, a factor can only be sentences or paths that were read in as one.
takes_text <- function(model) {
  is_python(model) && !reticulate::py_is_null_xptr(model) &&
    any(vapply(c("pretrained_cfg", "name_or_path"), reticulate::py_has_attr, TRUE, x = model))
}

as_arguments <- function(x, arg, call) {
  check_nesting(x, arg, call)
  check_that(length(x) > 0, "an input", x, arg, call)
  is_text <- function(x) rlang::is_scalar_character(x) && !inherits(x, "torchhooks_input")
  if (is.null(names(x)) && all(vapply(x, is_text, logical(1)))) {
    return(as_text(unlist(x), arg, call))
  }
  named <- any(rlang::have_name(x))
  check_that(!named || rlang::is_dictionaryish(x), "named throughout or not at all", x, arg, call)
  labels <- if (named) paste0(arg, "$", names(x)) else paste0(arg, "[[", seq_along(x), "]]")
  all_lone <- all(vapply(x, is_lone, logical(1)))
  Map(if (all_lone) as_numbers else as_argument, unclass(x), labels, list(call), USE.NAMES = named)
}

is_lone <- function(x) rlang::is_bare_atomic(x, n = 1) && !is.array(x) && !is.na(x)

# Beside an array, a lone number or flag is an option rather than data.
as_argument <- function(x, arg, call) {
  if (is.null(x)) {
    return(NULL)
  }
  if (!is_lone(x)) {
    return(as_input(x, arg = arg, call = call))
  }
  if (is_whole(x, -Inf)) as.integer(x) else x
}

as_text <- function(x, arg, call) {
  x <- as.character(x)
  check_complete(x, arg, call)
  if (length(x) == 0) {
    abort_torchhooks("input", paste0("`", arg, "` has no rows."), call = call)
  }
  garbled <- which(!validEnc(x))
  if (length(garbled) > 0) {
    message <- c(
      paste0("`", arg, "[", garbled[[1]], "]` is not valid text in its encoding."),
      i = "Declare the encoding when you read it, or convert it with `iconv()`."
    )
    abort_torchhooks("input", message, call = call)
  }
  as.list(enc2utf8(x))
}

# Always with a `dim`, as only then does reticulate make a NumPy array of it.
as_numbers <- function(x, arg, call, allow = "nothing") {
  x <- if (is.data.frame(x)) frame_as_matrix(x, arg, call) else from_integer64(x)
  ok <- is.numeric(x) || is.logical(x) || is.factor(x) || is.complex(x)
  check_that(ok && is.atomic(x), "numeric", x, arg, call)
  shape <- dim(x) %||% length(x)
  if (is.factor(x)) {
    x <- as.integer(x) - 1L
  } else if (is.object(x) || (allow == "NA" && !is.complex(x))) {
    x <- as.double(x)
  }
  if (is.null(dim(x))) {
    dim(x) <- shape
  }
  if (allow != "NA") {
    check_complete(x, arg, call, nan_is_fine = allow == "NaN")
  }
  x
}

# Its numbers are stored in the bits of doubles, which only bit64 can read.
from_integer64 <- function(x) {
  if (!inherits(x, "integer64")) {
    return(x)
  }
  rlang::check_installed("bit64", "to read `integer64` numbers.")
  loadNamespace("bit64")
  kept <- attributes(x)[intersect(c("dim", "dimnames", "names"), names(attributes(x)))]
  `attributes<-`(as.double(x), kept)
}

frame_as_matrix <- function(x, arg, call) {
  x[] <- lapply(x, from_integer64)
  numeric <- vapply(x, function(column) is.numeric(column) || is.logical(column), logical(1))
  if (!all(numeric)) {
    kinds <- vapply(x[!numeric], function(column) class(column)[[1]], character(1))
    message <- c(
      paste0("Every column of `", arg, "` must be numeric."),
      x = paste0("Not numeric: ", paste0(names(kinds), " (", kinds, ")", collapse = ", "), "."),
      i = "Leave them out, or encode them with `model.matrix()`.",
      i = if ("character" %in% kinds) {
        "For sentences or paths, pass that column by itself. For pairs, use `as_texts()`."
      }
    )
    abort_torchhooks("input", message, call = call)
  }
  x[] <- lapply(x, function(column) if (is.object(column)) column + 0 else column)
  as.matrix(x)
}

check_complete <- function(x, arg, call, nan_is_fine = FALSE) {
  missing <- if (anyNA(x)) which(is.na(x) & !(nan_is_fine & is.double(x) & is.nan(x)))
  if (length(missing) == 0) {
    return()
  }
  place <- arrayInd(missing[[1]], dim(x) %||% length(x))
  column <- if (is.matrix(x)) colnames(x)[place[[2]]]
  message <- paste0(
    "`", arg, "[", paste(place, collapse = ", "), "]` is ", format(x[[missing[[1]]]]),
    if (!is.null(column)) paste0(", in column '", column, "'"),
    if (length(missing) > 1) paste0(" (", length(missing), " values are missing in all)"),
    ". A model cannot take missing values."
  )
  abort_torchhooks("input", message, call = call)
}

as_targets <- function(y, model = NULL, arg = rlang::caller_arg(y), call = rlang::caller_env()) {
  force(arg)
  if (is.data.frame(y) && ncol(y) == 1) {
    y <- y[[1]]
  }
  if (is.null(y) || is_python(y)) {
    return(y)
  }
  if (inherits(y, "torchhooks_rows")) {
    return(rows_for_python(y, call))
  }
  if (!is.null(colnames(y)) && is_learner(model)) {
    outcomes <- unlist(call_python("outcome_names", model = model))
    if (length(outcomes) > 1 && any(outcomes %in% colnames(y))) {
      y <- in_column_order(y, outcomes, arg, call)
    }
  }
  classes <- learners_classes(y, model)
  if (!is.null(classes)) {
    return(as_numbers(by_label(y, classes, arg, "a class of the Learner", call), arg, call))
  }
  numbers <- as_numbers(y, arg, call)
  if (!is.factor(y) || is.null(model) || levels_are_certain(levels(y), model, arg, call)) {
    return(numbers)
  }
  call_python("factor", codes = numbers, levels = nlevels(y), .live = TRUE, .call = call)
}

# A Learner's classes, if `y` has any of their labels.
learners_classes <- function(y, model) {
  classes <- if ((is.factor(y) || is.character(y)) && is_learner(model)) class_names(model)
  if (!is.null(classes) && !anyDuplicated(classes) && any(y %in% classes)) classes
}

by_label <- function(y, levels, arg, what, call) {
  unknown <- setdiff(as.character(y), c(levels, NA))
  if (length(unknown) > 0) {
    message <- paste0("`", arg, "` has '", unknown[[1]], "', which is not ", what, ".")
    abort_torchhooks("input", message, call = call)
  }
  factor(as.character(y), levels)
}

# A factor becomes its codes, which is wrong if the model numbers the same names otherwise.
levels_are_certain <- function(levels, model, arg, call) {
  classes <- class_names(model)
  short <- function(names) tolower(sub(",.*", "", names))
  known <- short(levels) %in% short(classes)
  misplaced <- which(known & short(levels) != short(classes)[seq_along(levels)])
  if (length(misplaced) > 0) {
    level <- levels[[misplaced[[1]]]]
    message <- c(
      paste0(
        "'", level, "' is level ", misplaced[[1]], " of `", arg, "`, but class ",
        match(short(level), short(classes)), " of the model."
      ),
      i = "Give it the levels `make.unique(class_names(model))`, or pass 0-based class numbers."
    )
    abort_torchhooks("input", message, call = call)
  }
  all(known) || identical(levels, as.character(seq_along(levels) - 1))
}

# What a user's function returned, on its way into the model.
as_returned <- function(value) {
  if (is_python(value) || is.null(value) || is.character(value)) {
    return(value)
  }
  if (is.list(value) && !is.data.frame(value)) {
    return(lapply(check_nesting(value, "the function's result", NULL), as_returned))
  }
  numbers <- as_numbers(value, "the function's result", NULL, allow = "NaN")
  if (length(value) == 1 && is.null(dim(value))) numbers[[1]] else numbers
}

# What `as_images()` and its kin describe takes its names along itself.
input_row_names <- function(x) {
  if (inherits(x, "torchhooks_input")) {
    return(NULL)
  }
  if (rlang::is_bare_list(x) || inherits(x, "torchhooks_model_input")) {
    return(if (length(x) > 0 && !is_lone(x[[1]])) input_row_names(x[[1]]))
  }
  given <- if (is.data.frame(x)) {
    if (.row_names_info(x) > 0) rownames(x)
  } else if (is.atomic(x)) {
    rownames(x) %||% if (length(dim(x)) < 2) names(x)
  }
  if (!is.null(given)) as.list(readable_names(given))
}

readable_names <- function(names) {
  names[is.na(names)] <- ""
  garbled <- which(!validEnc(names))
  if (length(garbled) > 0) {
    names[garbled] <- iconv(names[garbled], "UTF-8", "UTF-8", sub = "byte")
    warning(torchhooks_warning("encoding", paste0(
      "The name of row ", garbled[[1]], " is not valid text in its encoding, and becomes '",
      names[[garbled[[1]]]], "'. Declare the encoding when you read it, or use `iconv()`."
    )))
  }
  enc2utf8(names)
}

# An input that goes with `x`. Its columns are matched by name, if both have names.
as_partner <- function(other, x, model, arg, call = rlang::caller_env()) {
  are_tables <- !is_python(x) && !is_python(other) && length(dim(x)) == 2 && length(dim(other)) == 2
  wanted <- if (are_tables && !is_learner(model) && !is.null(colnames(other))) colnames(x)
  as_input(in_column_order(other, wanted, arg, call), model, arg, call)
}

in_column_order <- function(table, wanted, arg, call, wanted_in = "x") {
  if (is.null(wanted) || identical(wanted, colnames(table))) {
    return(table)
  }
  absent <- setdiff(wanted, colnames(table))
  if (length(absent) > 0 || anyDuplicated(wanted)) {
    message <- if (length(absent) > 0) {
      sprintf("`%s` has no column '%s'.", arg, absent[[1]])
    } else {
      sprintf("`%s` repeats the column '%s'.", wanted_in, wanted[duplicated(wanted)][[1]])
    }
    abort_torchhooks("input", message, call = call)
  }
  table[, wanted, drop = FALSE]
}
