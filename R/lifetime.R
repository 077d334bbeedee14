#' Remove, pause and list hooks
#'
#' These work on everything that this package attaches to a model: hooks, recorders, statistics,
#' edits and event hooks. What was captured stays readable after removal, but a removed hook cannot
#' be used again; to switch a hook on and off, pause it.
#'
#' A copy or a saved file of a model has none of these hooks and no activations. The exception is
#' hooks that the model itself holds as attributes, as a U-Net does for its skip connections:
#' those keep working in the copy, and are left alone when `x` is a model.
#'
#' @param hooks,x A hook or a list of hooks. `x` may also be a model, which stands for all of this
#'   package's hooks on it.
#' @param code The code to run before the hooks are removed.
#' @param .env The hooks are removed when this frame exits.
#' @param model A torch module or a Learner. It can be given instead of `x`.
#' @returns `with_hooks()` returns the value of `code`. `list_hooks()` returns a tibble with a row
#'   for each hooked layer and the columns `layer`, `kind`, `direction` and `paused`. The others
#'   return their first argument, invisibly; `reset_hooks()` frees what was captured.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 3L), nn$ReLU())
#'
#' hooks <- pause_hooks(hook_outputs(model))
#' list_hooks(model)
#' resume_hooks(hooks)
#' output <- with_hooks(hooks, run_model(model, iris[1:4]))
#' list_hooks(model)
#'
#' first_layer <- function(x) {
#'   hook <- local_hooks(hook_output(model[[0]]))
#'   run_model(model, x)
#'   activations(hook)
#' }
#' first_layer(iris[1:2, 1:4])
#' @export
with_hooks <- function(hooks, code) {
  local_hooks(hooks)
  # After an error, a warning that an edit never fired would only distract.
  result <- NULL
  withr::defer(if (is.null(result)) suspendInterrupts(apply_to_hooks("remove_quietly", hooks)))
  result <- withVisible(code)
  if (result$visible) result$value else invisible(result$value)
}

#' @rdname with_hooks
#' @export
local_hooks <- function(hooks, .env = parent.frame()) {
  members <- as_hooks(hooks)
  check_alive(members)
  withr::defer(suspendInterrupts(remove_hooks(members)), envir = .env)
  call_python("check_usable", x = members)
  invisible(hooks)
}

as_hooks <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (rlang::is_bare_list(x)) {
    return(lapply(unname(x), as_hooks, arg = arg, call = call))
  }
  check_that(is_python(x), "a hook, a list of hooks or a model", x, arg, call)
}

apply_to_hooks <- function(action, x, call = rlang::caller_env()) {
  call_python(action, x = as_hooks(x, "x", call), .call = call)
  invisible(x)
}

#' @rdname with_hooks
#' @export
remove_hooks <- function(x, model = NULL) {
  x <- or_model(x, model)
  apply_to_hooks("remove_hooks", x)
}

#' @rdname with_hooks
#' @export
pause_hooks <- function(x, model = NULL) {
  x <- or_model(x, model)
  apply_to_hooks("pause_hooks", x)
}

#' @rdname with_hooks
#' @export
resume_hooks <- function(x, model = NULL) {
  x <- or_model(x, model)
  apply_to_hooks("resume_hooks", x)
}

#' @rdname with_hooks
#' @export
reset_hooks <- function(x, model = NULL) {
  x <- or_model(x, model)
  apply_to_hooks("reset_hooks", x)
}

#' @rdname with_hooks
#' @export
list_hooks <- function(model) {
  types <- c(layer = "character", kind = "character", direction = "character", paused = "logical")
  as_table(call_python("list_hooks", model = as_model(model))$values, types)
}
