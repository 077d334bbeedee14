#' Freeze and unfreeze parameters
#'
#' Frozen parameters get no gradients, and a frozen normalisation layer also stops updating its
#' running statistics. Freezing one owner of a tied parameter freezes the others, with a warning.
#' On a Learner, with no other argument, these call the Learner's own `freeze()` and `unfreeze()`.
#'
#' @param module A torch module or a Learner.
#' @param model Another name for `module`. If you use it, name the other arguments too.
#' @param weight,bias With both `TRUE`, every parameter. With only one `TRUE`, the parameters whose
#'   own name contains that word, such as `weight_ih_l0` or `in_proj_bias`.
#' @param layers Paths or globs of layers, each with everything inside it. By default, the whole
#'   model.
#' @param except Paths or globs of layers to leave as they are.
#' @param norm_stats If `TRUE`, a normalisation layer whose parameters are all frozen stays in eval
#'   mode, even after `model$train()`, until it is unfrozen. Copies and whole-model pickles keep
#'   this behaviour, so opening such a pickle needs torchhooks; a state dict does not.
#' @returns `module`, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$BatchNorm1d(8L), nn$Linear(8L, 3L))
#' freeze(model, except = "2")
#' find_layers(model, trainable = TRUE)
#' unfreeze(model)
#' @export
freeze <- function(module, weight = TRUE, bias = TRUE, layers = NULL, except = NULL,
                   norm_stats = TRUE, model = NULL) {
  module <- or_model(module, model)
  set_trainable("freeze", module, weight, bias, layers, except, norm_stats)
}

#' @rdname freeze
#' @export
unfreeze <- function(module, weight = TRUE, bias = TRUE, layers = NULL, except = NULL,
                     norm_stats = TRUE, model = NULL) {
  module <- or_model(module, model)
  set_trainable("unfreeze", module, weight, bias, layers, except, norm_stats)
}

set_trainable <- function(action, module, weight, bias, layers, except, norm_stats,
                          call = rlang::caller_env()) {
  call_python(
    action,
    module = as_model(module, call = call), weight = as_flag(weight, call = call),
    bias = as_flag(bias, call = call), layers = as_strings(layers, call = call),
    except_ = as_strings(except, call = call), norm_stats = as_flag(norm_stats, call = call),
    .call = call
  )
  invisible(module)
}

#' Choose parameters by name or kind
#'
#' @param module A torch module or a Learner.
#' @param model Another name for `module`. If you use it, name the other arguments too.
#' @param name Text that the parameter's dotted name must contain. `weight_parameters()` and
#'   `bias_parameters()` look only at the parameter's own name, not its parents'.
#' @param prefix Put in front of each name in the result, with a dot.
#' @param recurse If `FALSE`, only the module's own parameters.
#' @param ... `prefix` and `recurse`.
#' @returns A named list of the live parameters, which can be passed to an optimizer as it is.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' torch <- reticulate::import("torch")
#' model <- torch$nn$Sequential(torch$nn$Linear(4L, 8L), torch$nn$Linear(8L, 3L))
#' named_parameters(model, "1.")
#' optimizer <- torch$optim$AdamW(list(
#'   list(params = weight_parameters(model), weight_decay = 0.1),
#'   list(params = bias_parameters(model), weight_decay = 0)
#' ))
#' @export
named_parameters <- function(module, name, prefix = "", recurse = TRUE, model = NULL) {
  module <- or_model(module, model)
  pairs <- call_python(
    "named_parameters",
    module = as_model(module), name = as_string(name), prefix = as_string(prefix),
    recurse = as_flag(recurse), .live = TRUE
  )
  parameters <- lapply(pairs, `[[`, 2)
  names(parameters) <- unlist(lapply(pairs, `[[`, 1))
  new_parameters(parameters)
}

#' @rdname named_parameters
#' @export
weight_parameters <- function(module, ..., model = NULL) {
  module <- or_model(module, model)
  parameters_of_kind("weight_parameters", module, ...)
}

#' @rdname named_parameters
#' @export
bias_parameters <- function(module, ..., model = NULL) {
  module <- or_model(module, model)
  parameters_of_kind("bias_parameters", module, ...)
}

parameters_of_kind <- function(kind, module, prefix = "", recurse = TRUE) {
  call <- rlang::caller_env()
  new_parameters(call_python(
    kind,
    module = as_model(module, call = call), prefix = as_string(prefix, call = call),
    recurse = as_flag(recurse, call = call), .live = TRUE, .call = call
  ))
}

new_parameters <- function(x) structure(x, class = c("torchhooks_parameters", "list"))

# A named list would become a dictionary, of which an optimizer would see only the names.
#' @exportS3Method reticulate::r_to_py
r_to_py.torchhooks_parameters <- function(x, convert = FALSE) {
  reticulate::r_to_py(unname(unclass(x)), convert = convert)
}

#' @export
`[.torchhooks_parameters` <- function(x, i) new_parameters(NextMethod())

#' @export
c.torchhooks_parameters <- function(...) new_parameters(NextMethod())

#' @export
print.torchhooks_parameters <- function(x, ...) {
  describe_parameter <- function(parameter) {
    shape <- call_python("attribute", obj = parameter, name = "shape")
    paste0(shape_text(shape), if (!parameter$requires_grad) ", frozen")
  }
  writeLines(c(
    paste("<parameters>", length(x)),
    listing_lines(names(x), vapply(x, describe_parameter, ""))
  ))
  invisible(x)
}

#' Find or switch a model's device
#'
#' `switch_device()` moves a model or tensor while `code` runs and then puts each tensor back
#' where it was, also after an error. Tied weights stay tied and optimizers stay valid. A device
#' that is not available, or a move that would lose values, is refused before anything moves.
#'
#' @param obj A tensor, a torch module or a Learner.
#' @param model Another name for `obj`. If you use it, name the other arguments too.
#' @param target A device, such as `"cuda"` or `"cpu"`.
#' @param code The code to run.
#' @param optimizer An optimizer whose state is to move too. It is needed if the optimizer takes
#'   steps both inside and outside `code`.
#' @returns `device()` returns the device's name, or `NULL` if the model is spread over several or
#'   has no tensors. `switch_device()` returns the value of `code`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' torch <- reticulate::import("torch")
#' model <- torch$nn$Linear(4L, 2L)
#' fastest <- if (torch$cuda$is_available()) "cuda" else "cpu"
#' switch_device(model, fastest, run_model(model, iris[1:2, 1:4]))
#' device(model)
#' @export
device <- function(obj, model = NULL) {
  obj <- or_model(obj, model)
  call_python("device", obj = as_model(obj))
}

#' @rdname device
#' @export
switch_device <- function(obj, target, code, optimizer = NULL, model = NULL) {
  obj <- or_model(obj, model)
  check_that(!is.null(target), "a device", target, "target", environment())
  moved <- call_python(
    "switch_device",
    obj = as_model(obj), target = as_device(target), optimizer = optimizer, .live = TRUE
  )
  call_python("method", obj = moved, name = "__enter__", .live = TRUE)
  withr::defer(call_python("method", obj = moved, name = "__exit__", args = list(NULL, NULL, NULL)))
  code
}
