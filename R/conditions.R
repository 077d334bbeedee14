abort_torchhooks <- function(kind, message, ..., call = rlang::caller_env()) {
  rlang::abort(message, class = error_classes(kind), ..., call = call)
}

error_classes <- function(kind) c(paste0("torchhooks_", kind, "_error"), "torchhooks_error")

torchhooks_warning <- function(kind, message) {
  classes <- c(paste0("torchhooks_", kind, "_warning"), "torchhooks_warning")
  warningCondition(message, class = classes)
}

abort_failure <- function(failure, call) {
  if (!is.null(failure$condition)) {
    stop(failure$condition$value)
  }
  message <- failure$message
  if (failure$kind == "missing_package") {
    message <- c(message, i = paste("The Python in use is", reticulate::py_exe()))
  }
  abort_torchhooks(failure$kind, message, layer = failure$layer, call = call)
}

# Other Python libraries' warnings are for the console, not for a report.
relay_warnings <- function(messages) {
  if (!isTRUE(getOption("knitr.in.progress"))) {
    for (message in messages) warning(torchhooks_warning("python", message))
  }
}

# When R calls a model directly, reticulate signals our exceptions itself. This gives them the
# classes that they would have had from us.
exception_classes <- function(classes) {
  if (!"torchhooks.utils.errors.TorchhooksError" %in% classes) {
    return(classes)
  }
  name <- sub(".*[.](.*)Error$", "\\1", classes[[1]])
  ours <- if (name == "R") the$failure_classes else error_classes(tolower(name))
  union(setdiff(classes, c("error", "condition")), c(ours, "error", "condition"))
}
