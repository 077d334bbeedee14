#' fastai callbacks that hook layers during a fit
#'
#' Pass these to a Learner, as in `learn$fit(3L, cbs = callback)`. A fit that fails or is
#' interrupted leaves no hook behind, and an exported Learner carries neither hooks nor R
#' functions.
#'
#' `ActivationStats()` is [hook_stats()] for a Learner, with fastai's definitions: near zero means
#' at most 0.05, which includes every negative value, and histograms have 40 bins from 0 to 10.
#'
#' @param modules A list of modules, or addresses or globs of layers. By default, every layer
#'   that has parameters of its own.
#' @param every Run the hooks on every so many training batches, starting with the first, and on no
#'   validation batch. By default `HookCallback()` fires on all batches of both kinds.
#' @param remove_end If `FALSE`, the hooks stay on after the fit, until `callback$remove()`.
#' @param hook A function as `hook_func` of [Hook()]. Without one, the outputs are stored.
#' @param include_paramless If `TRUE`, the default `modules` include layers without parameters,
#'   such as `ReLU`.
#' @param with_hist If `TRUE`, also keep histograms.
#' @param ... For `ActivationStats()`: `modules`, `every`, `remove_end` and `include_paramless`,
#'   as for `HookCallback()`.
#' @inheritParams Hook
#' @inheritParams hook_stats
#' @returns A fastai `Callback`. After a fit, `callback$hooks` of a `HookCallback()` are its
#'   [Hooks()]. `as.data.frame()`, `summary()` and [autoplot()] work on an `ActivationStats()` as
#'   they do for [hook_stats()].
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' stats <- ActivationStats()
#' sizes <- HookCallback(every = 2, hook = function(module, input, output) dim(to_array(output)))
#'
#' tabular <- reticulate::import("fastai.tabular.all")
#' loaders <- tabular$TabularDataLoaders$from_df(
#'   as_pandas(iris),
#'   cont_names = names(iris)[1:4], y_names = "Species", bs = 16L
#' )
#' learn <- tabular$tabular_learner(loaders, layers = list(8L))
#' with(learn$no_bar(), learn$fit(1L, cbs = list(stats, sizes)))
#' head(as.data.frame(stats))
#' str(sizes$hooks$stored)
#' @export
HookCallback <- function(modules = NULL, every = NULL, remove_end = TRUE, is_forward = TRUE,
                         detach = TRUE, cpu = TRUE, hook = NULL, include_paramless = FALSE) {
  options <- callback_options(
    modules, every, remove_end, is_forward, detach, cpu, hook, include_paramless
  )
  new_live(call_python("HookCallback", !!!options, .live = TRUE), "torchhooks_callback")
}

#' @rdname HookCallback
#' @export
ActivationStats <- function(with_hist = FALSE, ..., grad = FALSE, near_zero = "fastai",
                            threshold = 0.05) {
  callback <- call_python(
    "ActivationStats",
    with_hist = as_flag(with_hist), grad = as_flag(grad), near_zero = as_string(near_zero),
    threshold = threshold, !!!callback_options(..., call = environment()), .live = TRUE
  )
  new_live(callback, c("torchhooks_callback", "torchhooks_stats"))
}

callback_options <- function(modules = NULL, every = NULL, remove_end = TRUE, is_forward = TRUE,
                             detach = TRUE, cpu = TRUE, hook = NULL, include_paramless = FALSE,
                             call = rlang::caller_env()) {
  if (is.character(modules)) {
    modules <- as_strings(modules, call = call)
  } else if (!is.null(modules)) {
    checked <- as_modules(modules, call = call)
    modules <- if (is_python(modules) || any(rlang::have_name(modules))) checked else modules
  }
  list(
    modules = modules,
    every = as_count(every, null = TRUE, call = call),
    remove_end = as_flag(remove_end, call = call),
    is_forward = as_flag(is_forward, call = call),
    detach = as_flag(detach, call = call),
    cpu = as_flag(cpu, call = call),
    hook = if (!is.null(hook)) as_hook_function(hook, call = call),
    include_paramless = as_flag(include_paramless, call = call)
  )
}

#' @export
`$.torchhooks_callback` <- function(x, name) {
  value <- NextMethod()
  if (is_hooks(value)) new_hooks(value) else value
}

#' @export
format.torchhooks_callback <- function(x, ...) {
  title <- reticulate::py_repr(x)
  if (is.null(x$hooks)) {
    return(paste0("<", title, "> not yet used in a fit"))
  }
  hook_heading(x$hooks, title)
}
