covariate_columns <- function(x) {
  if (is.data.frame(x)) as.list(x) else if (is.atomic(x) && length(dim(x)) < 2) list(covariate = x)
}

# The levels of each covariate that is no number. New rows must get the indicators of the fit.
covariate_coding <- function(x) {
  lapply(covariate_columns(x), function(column) {
    if (is.factor(column) || is.character(column)) levels(factor(column))
  })
}

as_covariates <- function(x, coding, call = rlang::caller_env()) {
  columns <- covariate_columns(x)
  if (length(coding) == 0 || is.null(columns)) {
    return(as_variable(if (is.logical(x)) x + 0 else x, arg = "covariates", call = call))
  }
  if (length(columns) == 1 && length(coding) == 1) {
    names(columns) <- names(coding)
  }
  absent <- setdiff(names(coding), names(columns))
  check_that(length(absent) == 0, paste0("a table with '", absent[1], "'"), x, "covariates", call)
  coded <- Map(indicators, columns[names(coding)], coding, names(coding), list(call))
  numbers <- do.call(cbind, unname(coded))
  rownames(numbers) <- unlist(input_row_names(x))
  as_variable(numbers, arg = "covariates", call = call)
}

# As in `lm()`, the first level is the reference.
indicators <- function(column, levels, name, call) {
  if (is.null(levels)) {
    ok <- is.numeric(column) || is.logical(column)
    check_that(ok, "numbers, flags, a factor or strings", column, name, call)
    names <- paste0(name, if (NCOL(column) > 1) seq_len(ncol(column)))
    return(matrix(as.double(from_integer64(column)), NROW(column), dimnames = list(NULL, names)))
  }
  check_that(length(levels) > 1, "a covariate with two values or more", levels, name, call)
  unknown <- setdiff(as.character(column[!is.na(column)]), levels)
  check_that(length(unknown) == 0, "among the levels of the fit", unknown[1], name, call)
  `colnames<-`(outer(as.character(column), levels[-1], "==") + 0, paste0(name, levels[-1]))
}
