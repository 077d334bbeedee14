#' Keep the outputs or gradients of layers
#'
#' After each forward pass, the hooks hold a copy of what every call of their layer returned,
#' made before any later in-place operation could change it. Read them with [activations()].
#' They hold the latest pass only; use a [Recorder()] or [extract_activations()] for many batches.
#'
#' Hooks never change the model's outputs or gradients. The hooks made by these functions remove
#' themselves once nothing refers to them; see [with_hooks()] to remove them at a known point.
#'
#' @param module A torch module or a Learner.
#' @param modules A model, or a list of modules. Unnamed modules are named by their position.
#' @param model Another name for the first argument. If you use it, name the other arguments too.
#' @param detach If `FALSE`, the tensors in `$stored` stay in the autograd graph. The loss then
#'   depends on them. The exception is an output that shares memory with the layer's input (an
#'   in-place `ReLU`, `Flatten`): its stored copy is a side branch of the graph.
#' @param cpu If `TRUE`, values from another device are kept on the CPU.
#' @param grad If `TRUE`, keep the gradient at each output during a backward pass instead.
#' @param layers Addresses of layers, such as `"layer1"`, `"layer1.0.relu#2"` or `"fc:input"`, with
#'   globs if you like; see [torchhooks-package]. By default, the model's direct children.
#' @param gather If `TRUE`, join the rows of all `torch.distributed` processes. Every process must
#'   then run the layer, or the others wait for it.
#' @returns A live `Hook`, or for `hook_outputs()` live `Hooks`; see [Hook()] for their fields.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 3L), nn$ReLU(inplace = TRUE))
#'
#' hooks <- hook_outputs(model)
#' output <- with_hooks(hooks, run_model(model, iris[1:2, 1:4]))
#' activations(hooks)[["0"]]
#'
#' hook <- hook_output(model[[0]], grad = TRUE)
#' with_hooks(hook, model(to_tensor(iris[1:2, 1:4]))$sum()$backward())
#' activations(hook)
#' @export
hook_outputs <- function(modules, detach = TRUE, cpu = FALSE, grad = FALSE, layers = NULL,
                         gather = FALSE, model = NULL) {
  modules <- or_model(modules, model)
  hooks <- call_python(
    "hook_outputs",
    modules = as_modules(modules), detach = as_detach(detach), cpu = as_flag(cpu),
    grad = as_flag(grad), layers = as_strings(layers), gather = as_flag(gather), .live = TRUE
  )
  new_hooks(hooks)
}

#' @rdname hook_outputs
#' @export
hook_output <- function(module, detach = TRUE, cpu = FALSE, grad = FALSE, gather = FALSE,
                        model = NULL) {
  module <- or_model(module, model)
  hook <- call_python(
    "hook_output",
    module = as_model(module), detach = as_detach(detach), cpu = as_flag(cpu), grad = as_flag(grad),
    gather = as_flag(gather), .live = TRUE
  )
  new_hook(hook)
}

#' Run a function on the values of layers
#'
#' `hook_func` is called each time a layer runs. It gets copies, and what it returns goes to
#' `$stored` and never into the model; to change a layer's value, use [hook_edit()].
#'
#' @section R functions inside a model:
#' An error stops the run cleanly, and arrives with its own class and a field `layer`. Warnings
#' and messages are held until Python has returned, so use [cat()] for output that must appear at
#' once. R cannot be called from another thread: that is an error, and while an R function is
#' attached, autograd runs backward passes on R's thread.
#'
#' @param m A torch module or a Learner.
#' @param ms A model, or a list of modules. Unnamed modules are named by their position.
#' @param hook_func An R or Python function of `(module, input, output)`. `input` is a list of the
#'   call's arguments, and `output` a tensor or a list. If it has an argument `layer`, that argument
#'   gets the layer's name. At an address `layer:input` the function runs before the layer, and
#'   `output` is the layer's first input.
#' @param is_forward If `FALSE`, the function is called in the backward pass, with lists of the
#'   gradients at the inputs and the outputs.
#' @inheritParams hook_outputs
#' @returns A live `Hook` or `Hooks`. `$stored` is the latest call's value, for `Hooks` in a named
#'   list, and `$remove()` takes the hooks off. [length()], [names()], `[[` and [as.list()] work
#'   on `Hooks`, and `with(hooks, code)` is [with_hooks()].
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 3L), nn$ReLU())
#'
#' hooks <- Hooks(model, function(module, input, output) range(to_array(output)))
#' output <- with(hooks, run_model(model, iris[1:4]))
#' hooks$stored
#' @export
Hook <- function(m, hook_func, is_forward = TRUE, detach = TRUE, cpu = FALSE, gather = FALSE,
                 model = NULL) {
  m <- or_model(m, model)
  hook <- call_python(
    "Hook",
    m = as_model(m), hook_func = as_hook_function(hook_func), is_forward = as_flag(is_forward),
    detach = as_detach(detach), cpu = as_flag(cpu), gather = as_flag(gather), .live = TRUE
  )
  new_hook(hook)
}

as_hook_function <- function(fn, arg = rlang::caller_arg(fn), call = rlang::caller_env()) {
  as_callback(fn, "boxed", arg, call, takes = c("module", "input", "output"))
}

#' @rdname Hook
#' @export
Hooks <- function(ms, hook_func, is_forward = TRUE, detach = TRUE, cpu = FALSE, layers = NULL,
                  gather = FALSE, model = NULL) {
  ms <- or_model(ms, model)
  hooks <- call_python(
    "Hooks",
    ms = as_modules(ms), hook_func = as_hook_function(hook_func),
    is_forward = as_flag(is_forward), detach = as_detach(detach), cpu = as_flag(cpu),
    layers = as_strings(layers), gather = as_flag(gather), .live = TRUE
  )
  new_hooks(hooks)
}

new_watcher <- function(object, class = NULL) new_live(object, c(class, "torchhooks_watcher"))

new_hook <- function(object) new_watcher(object, "torchhooks_hook")

# By its Python class, as hooks that a model or a callback holds lack ours.
is_hooks <- function(x) inherits(x, "torchhooks.hooks.hook.Hooks")

new_hooks <- function(object) new_watcher(object, "torchhooks_hooks")

#' @export
names.torchhooks_hooks <- function(x) as.character(call_python("status", hook = x)$layers)

#' @export
length.torchhooks_hooks <- function(x) {
  if (reticulate::py_is_null_xptr(x)) 0L else as.integer(call_python(
    "method",
    obj = x, name = "__len__"
  ))
}

#' @export
`[[.torchhooks_hooks` <- function(x, i) {
  key <- if (is.character(i)) as_string(i) else as_index(i)
  check_that(is.character(i) || i <= length(x), paste("at most", length(x)), i, "i", environment())
  new_hook(call_python("method", obj = x, name = "__getitem__", args = list(key), .live = TRUE))
}

#' @export
`$.torchhooks_hooks` <- function(x, name) {
  check_alive(x, call = NULL)
  if (name == "stored" || reticulate::py_has_attr(x, name)) NextMethod() else x[[name]]
}

#' @export
as.list.torchhooks_hooks <- function(x, ...) {
  hooks <- call_python("attribute", obj = x, name = "hooks", .live = TRUE)
  stats::setNames(lapply(hooks, new_hook), names(x))
}

#' @export
format.torchhooks_hooks <- function(x, ...) c(hook_heading(x, "Hooks"), held_lines(x))

#' @export
format.torchhooks_hook <- function(x, ...) c(hook_heading(x, "Hook"), held_lines(x))

held_lines <- function(x) {
  held <- call_python("held_shapes", hooks = x)
  describe_call <- function(shapes) {
    if (length(shapes) == 0) "a value" else toString(vapply(shapes, shape_text, ""), width = 60)
  }
  listing_lines(
    c(names(held$shapes), held$silent),
    c(vapply(held$shapes, describe_call, ""), rep("nothing captured", length(held$silent)))
  )
}

# In `hook_outputs(model, "layer1")`, fastai's order of arguments puts the name on `detach`.
as_detach <- function(detach, call = rlang::caller_env()) {
  if (is.character(detach)) {
    layers <- deparse1(detach)
    advice <- paste0("To choose layers, write `hook_outputs(model, layers = ", layers, ")`.")
    abort_torchhooks("argument", c("`detach` must be TRUE or FALSE.", i = advice), call = call)
  }
  as_flag(detach, call = call)
}
