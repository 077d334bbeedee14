# A live object is the Python object itself with our classes in front, so it can be passed to
# any Python function.
new_live <- function(object, class) {
  class(object) <- c(class, "torchhooks_live", class(object))
  object
}

#' @export
`$.torchhooks_live` <- function(x, name) {
  check_alive(x, call = NULL)
  switch(name,
    stored = call_python("attribute", obj = x, name = "stored", .live = TRUE, .call = NULL),
    data = activations(x),
    samples = n_samples(x),
    drop = function(layers) call_method(x, "drop", as_strings(layers)),
    remove = ,
    pause = ,
    resume = ,
    reset = function() call_method(x, name),
    NextMethod()
  )
}

call_method <- function(x, name, ...) {
  call_python("method", obj = x, name = name, args = list(...), .call = rlang::caller_env())
  invisible(x)
}

#' @export
print.torchhooks_live <- function(x, ...) {
  dead <- reticulate::py_is_null_xptr(x)
  writeLines(if (dead) c("<dead torchhooks object>", dead_message[-1]) else format(x, ...))
  invisible(x)
}

#' @export
format.torchhooks_live <- function(x, ...) reticulate::py_repr(x)

#' @export
with.torchhooks_watcher <- function(data, expr, ...) {
  with_hooks(data, expr)
}

hook_heading <- function(x, title) {
  status <- call_python("status", hook = x)
  layers <- length(status$layers)
  paste0("<", title, "> ", layers, " layer", if (layers != 1) "s", ", ", status$state)
}
