#' What a layer does for a prediction
#'
#' The gradient of each row's target score at the layers' outputs. It works on frozen models, and
#' leaves every parameter's `grad` and `requires_grad` alone, as do [grad_cam()] and
#' [attribution()], which build on it.
#'
#' @inheritParams run_model
#' @inheritParams hook_outputs
#' @param target A class by its index from 1 or by its label (see [class_names()]), either one for
#'   all rows or one per row; or a function that computes a tensor with one number per row from the
#'   model's output, for whichever rows are in the batch. By default, each row's predicted class.
#'   For a language model the classes are tokens, given by their text, such as `" Paris"` with its
#'   space, or by their id plus 1. [versus()], [target_log_prob()] and [target_kl()] make other
#'   targets. With several `positions`, a list may give each row a class for each position.
#' @param positions Where the score is read, if the model gives one for each token: among each row's
#'   real tokens, from 1 or back from -1, as one vector for all rows or a list with one for each,
#'   such as `as.list(c(3, 5))` for two rows. The scores of several positions are added. By default
#'   the score is read at the mask token of a masked language model, and otherwise the last token.
#'   That default gives a warning for a token classifier, and for a masked model's row that has no
#'   mask or several.
#' @param element Which part of a nested output to take, by name or position. By default its first
#'   tensor.
#' @returns A named list of arrays as from [activations()], with the rows first. At padding they
#'   have what the model computed, and `NA` where it computed nothing.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("timm/resnet18.a1_in1k")
#' picture <- file.path(R.home("doc"), "html", "logo.jpg")
#' layer_gradients(model, picture, c("layer3", "layer4"), target = "tabby")
#' @export
layer_gradients <- function(model, x, layers = NULL, target = NULL, batch_size = NULL,
                            element = NULL, positions = NULL, max_bytes = NULL,
                            progress = interactive()) {
  as_activations(call_python(
    "layer_gradients",
    model = as_model(model), x = as_input(x, model), layers = as_strings(layers),
    target = as_target(target, x = x), batch_size = as_count(batch_size, null = TRUE),
    element = as_element(element), positions = as_token_positions(positions),
    max_bytes = as_bytes(max_bytes), row_names = input_row_names(x),
    progress = as_progress(progress)
  ))
}

# Rows are paired by their order, which names that say otherwise must not hide.
check_same_order <- function(row_names, ...) {
  row_names <- unlist(row_names)
  for (arg in ...names()) {
    own <- list(...)[[arg]]
    if (length(own) == length(row_names) && setequal(own, row_names) && any(own != row_names)) {
      warning(torchhooks_warning("order", paste0(
        "`", arg, "` has the names of the rows of `x` in another order, but is paired with them ",
        "by order. Sort it first."
      )))
    }
  }
}

#' Each row's gradient of its own loss
#'
#' The result is what running each row alone in eval mode would give: the score matrix for
#' influence measures and sandwich variances, or what private training clips. Frozen parameters
#' are skipped, and every parameter's `grad` is left alone.
#'
#' @section Methods:
#' `"layers"` runs one backward pass and computes the gradients of `Linear` and convolution layers
#' from their inputs and output gradients; norms of `Linear` layers are found without building the
#' gradients. `"vmap"` uses `torch.func`, and `"loop"` runs row by row. `"auto"` takes the first of
#' these that is right for each parameter: `"layers"` is not used for a weight that is also used
#' elsewhere, a layer whose first dimension is not the batch, or a model that branches on its data.
#' Both fast methods are checked against one row run alone. A method that is asked for by name and
#' does not apply is an error.
#'
#' In single precision, rounding can put a value on the other side of a kink such as ReLU's. The
#' gradients of a deep network then depend on the method, on ResNet-18 by a few parts in a thousand.
#' A model in double precision avoids that.
#'
#' @inheritParams run_model
#' @param y The targets, one per row of `x`, or `NULL` if a data loader supplies them. A factor
#'   becomes its 0-based codes, and numeric class labels must start at 0.
#' @param loss `"cross_entropy"`, `"mse"`, `"bce_with_logits"`, a torch loss, or a
#'   `function(output, target)`. A function gets the model's whole output for a batch of one row,
#'   and must compute with the tensors; see [tensor-arithmetic]. If it
#'   returns several numbers they are summed, whereas the named losses average.
#' @param params Paths or globs of parameters, or of layers for all the parameters in them. By
#'   default, all.
#' @param batch_size Rows per forward pass.
#' @param method `"auto"`, `"layers"`, `"vmap"` or `"loop"`.
#' @param max_bytes The largest result allowed, in bytes. A larger result is refused before it is
#'   computed. By default, a quarter of the memory of the machine or container.
#' @param type A Python class of modules. The rule does not apply to its subclasses.
#' @param rule A `function(layer, input, grad_output)` that returns a list, named like the layer's
#'   own parameters, of their gradients as `[row, ...]`. A rule that disagrees with a row run
#'   alone is not used, and a warning says so.
#' @returns `per_sample_grads()` returns a list of arrays `[row, ...]` named by parameter.
#'   `per_sample_norms()` returns a matrix `[row, parameter]` of their Euclidean norms.
#'   `register_per_sample_rule()` extends the method `"layers"` and returns `NULL`, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$PReLU(), nn$Linear(8L, 3L))
#' per_sample_grads(model, iris[1:4], iris$Species, "cross_entropy", params = "2")
#'
#' absolute <- function(output, target) mean(abs(output - target))
#' head(per_sample_norms(model, iris[1:4], iris[1:3], absolute))
#'
#' register_per_sample_rule(nn$PReLU, function(layer, input, grad_output) {
#'   list(weight = (input$clamp(max = 0) * grad_output)$sum(1L, keepdim = TRUE))
#' })
#' head(per_sample_norms(model, iris[1:4], iris$Species, "cross_entropy", method = "layers"))
#' @export
per_sample_grads <- function(model, x, y, loss, params = NULL, batch_size = 32, method = "auto",
                             max_bytes = NULL, progress = interactive()) {
  found <- call_python(
    "per_sample_grads",
    model = as_model(model), x = as_input(x, model), y = as_targets(y, model), loss = as_loss(loss),
    params = as_strings(params), batch_size = as_count(batch_size), method = as_string(method),
    max_bytes = as_bytes(max_bytes),
    row_names = input_row_names(x),
    progress = as_progress(progress)
  )
  with_tokens(named_values(found), found)
}

#' @rdname per_sample_grads
#' @export
per_sample_norms <- function(model, x, y, loss, params = NULL, batch_size = 32, method = "auto",
                             max_bytes = NULL, progress = interactive()) {
  found <- call_python(
    "per_sample_norms",
    model = as_model(model), x = as_input(x, model), y = as_targets(y, model), loss = as_loss(loss),
    params = as_strings(params), batch_size = as_count(batch_size), method = as_string(method),
    max_bytes = as_bytes(max_bytes), row_names = input_row_names(x),
    progress = as_progress(progress)
  )
  with_tokens(structure(found$values, dimnames = list(found$row_names, found$params)), found)
}

#' @rdname per_sample_grads
#' @export
register_per_sample_rule <- function(type, rule) {
  invisible(call_python(
    "register_per_sample_rule",
    layer_type = type,
    rule = as_callback(rule, "value", takes = c("layer", "input", "grad_output"))
  ))
}
