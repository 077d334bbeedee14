# Wraps an R function so that nothing can jump out of it through Python's frames, which would skip
# their clean-up or crash R. `result` says what Python gets back: the value converted ("value"),
# the R value in a box that Python hands back untouched ("boxed"), or a "flag". `takes` names the
# arguments that it will be given.
as_callback <- function(fn, result, arg = rlang::caller_arg(fn), call = rlang::caller_env(),
                        takes = NULL) {
  if (is_python(fn)) {
    return(fn)
  }
  check_that(is.function(fn), "a function", fn, arg, call)
  warn_of_interrupts()
  guarded <- reticulate::r_to_py(guard(fn, result, takes), convert = TRUE)
  call_python(
    "wrap_function",
    guarded = guarded, parameters = as.list(names(formals(args(fn)))), .live = TRUE
  )
}

is_windows <- function() .Platform$OS.type == "windows"

# Outside an interactive session, an interrupt ends R anyway.
warn_of_interrupts <- function() {
  if (is_windows() && rlang::is_interactive() && is.null(the$warned_of_interrupts)) {
    the$warned_of_interrupts <- TRUE
    warning(torchhooks_warning("interrupts", paste(
      "On Windows, pressing Esc or Ctrl-C while a model calls your R function can crash R, so save",
      "your work before a long run. Hooks, pools and targets that are no R function do not have",
      "this risk. This is said once in each session."
    )))
  }
}

# Interrupts are suspended while this runs; see bridge/signals.py.
guard <- function(fn, result, takes) {
  force(fn)
  force(result)
  force(takes)
  function(parcel, layer) {
    outcome <- NULL
    on.exit(if (is.null(outcome)) return(failed(jump_error(), layer)))
    outcome <- tryCatch(
      withCallingHandlers(
        {
          given <- unpack(parcel)
          value <- call_user(fn, c(given[[1]], given[[2]]), takes)
          reticulate::py_call(the$leave_r)
          returned(value, result)
        },
        warning = function(condition) hold(condition, layer, "muffleWarning"),
        message = function(condition) hold(condition, layer, "muffleMessage")
      ),
      error = function(condition) failed(condition, layer),
      interrupt = function(condition) list("interrupt", NULL)
    )
    outcome
  }
}

call_user <- function(fn, given, takes) {
  parameters <- names(formals(args(fn)))
  count <- sum(!rlang::have_name(given))
  wrong_number <- function() {
    takes <- takes %||% if (count == 1) "x" else paste0("x", seq_len(count))
    abort_torchhooks("argument", c(
      paste0(
        "The function is given ", count, " argument", if (count != 1) "s", ", but it is `function(",
        toString(parameters), ")`."
      ),
      i = paste0("Write `function(", toString(takes), ")`.")
    ), call = NULL)
  }
  if (!is.null(args(fn)) && !"..." %in% parameters && length(given) > length(parameters)) {
    wrong_number()
  }
  absent <- setdiff(parameters[-seq_len(count)], names(given))
  explain <- function(error) {
    if (conditionMessage(error) %in% vapply(absent, missing_message, "")) wrong_number()
    explain_tensor_misuse(error, given)
  }
  withCallingHandlers(do.call(fn, given, quote = TRUE), error = explain)
}

missing_message <- function(name) {
  gettextf("argument \"%s\" is missing, with no default", name, domain = "R")
}

returned <- function(value, result) {
  switch(result,
    flag = list("value", as_flag(as.vector(as_data(value)), "the result")),
    boxed = list("boxed", box(value)),
    value = list("value", as_returned(value))
  )
}

box <- function(value) list2env(list(value = value), parent = emptyenv())

jump_error <- function() {
  simpleError(paste(
    "The function tried to jump out of the model, by a condition, a restart or return().",
    "Use stop() to end the run."
  ))
}

with_layer <- function(condition, layer) {
  if (is.null(layer) || is_python(condition)) {
    return(condition)
  }
  condition$layer <- layer
  if (!inherits(condition, "message")) {
    condition$message[1] <- paste0("In the hook on layer '", layer, "': ", condition$message[1])
  }
  condition
}

failed <- function(condition, layer) {
  if (is_python(condition)) {
    condition <- simpleError(sub("\nRun `reticulate::py_last.*", "", conditionMessage(condition)))
  }
  condition <- with_layer(condition, layer)
  class(condition) <- union(
    setdiff(class(condition), c("error", "condition")),
    c(error_classes("callback"), "error", "condition")
  )
  the$failure_classes <- setdiff(class(condition), c("rlang_error", "simpleError"))
  fields <- Filter(is.atomic, unclass(condition))
  fields <- fields[setdiff(names(fields), c("", "message", "call", "args"))]
  list("error", box(condition), conditionMessage(condition), if (length(fields) > 0) fields)
}

# Signals the condition when the R call that entered Python returns, whoever made that call.
hold <- function(condition, layer = NULL, muffle = NULL) {
  if (!is.null(muffle) && is.null(findRestart(muffle, condition))) {
    return()
  }
  entries <- vapply(sys.calls(), is_call_from_python, logical(1))
  frame <- sys.frame(max(which(entries)) - 1)
  if (is.null(frame$.torchhooks_held)) {
    frame$.torchhooks_held <- queue <- new.env(parent = emptyenv())
    do.call(on.exit, list(as.call(list(release, queue)), TRUE), envir = frame)
  }
  queue <- frame$.torchhooks_held
  queue$size <- (queue$size %||% 0L) + 1L
  queue[[as.character(queue$size)]] <- with_layer(condition, layer)
  if (!is.null(muffle)) invokeRestart(muffle)
}

is_call_from_python <- function(call) {
  is.language(call[[1]]) && identical(utils::tail(all.names(call[[1]]), 1), "call_r_function")
}

release <- function(queue) {
  for (i in seq_len(queue$size)) {
    condition <- queue[[as.character(i)]]
    if (inherits(condition, "warning")) warning(condition) else message(condition)
  }
}

hold_python_warning <- function(kind, message) {
  hold(torchhooks_warning(kind, message))
  NULL
}
