#' Tabulate a model's layers and costs
#'
#' Follows one forward pass through a copy of the model that has shapes but no values. Real values
#' are computed only if the model depends on its data or has other libraries' hooks on it.
#'
#' @section What is counted:
#' `macs` are the multiply-accumulates of convolutions, matrix products, attention and recurrent
#' layers, without biases, norms or activation functions. Attention counts in full even if it is
#' causal. Operations that should count and could not are named in a warning. `activations` is the
#' number of output elements of convolutions.
#'
#' Work is charged to the module whose `forward` did it, and a tied parameter to its first owner. To
#' override its own count (not its children's), a Python module can define a method
#' `macs(self, out, *inputs)` or `activations(self, out, *inputs)`.
#'
#' @param learn,m A torch module or a Learner.
#' @param model Another name for the first argument.
#' @param ... Example inputs, as for [run_model()]; named ones are keyword arguments. Without
#'   these or `input_size`, a Learner supplies one row of its data, and for other models the input
#'   is made up as for [dummy_eval()]. Not used by `print()`.
#' @param input_size One sample's shape, such as `c(3, 224, 224)`, run as a batch of one; or a list
#'   of shapes for several inputs.
#' @param depth Leave out deeper rows, adding their counts to their ancestors so that sums hold.
#' @param x A table from `layer_info()`.
#' @param width The width to fit the table into.
#' @returns `layer_info()` returns a tibble with a row for each module call in the order the calls
#'   start, the model first. Modules that own parameters and never ran follow with `call = 0`.
#'   * `layer`, `call`, `type`: the path, the number of this call, and the class.
#'   * `depth`, `leaf`: how many calls enclose this one, and whether the module has no children.
#'   * `input_shape`, `output_shape`: list columns with the shape of the first tensor.
#'   * `params`, `trainable_params`, `macs`, `activations`: the row's own share, so the sum of a
#'     column is the model's total.
#'   * `output_bytes`: the size of all that the call returned.
#'   * `other_shapes`, if any call returns several tensors: the shapes of those after the first.
#'
#'   It prints as a tree with totals, and as an ordinary tibble once you subset or change it.
#'   `count_macs()` and `count_activations()` return the totals.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' block <- nn$Sequential(nn$Conv2d(3L, 8L, 3L), nn$ReLU())
#' model <- nn$Sequential(block, nn$Flatten(), nn$Linear(288L, 10L))
#'
#' info <- layer_info(model, input_size = c(3, 8, 8))
#' info
#' print(info, depth = 1)
#' count_macs(model, input_size = c(3, 8, 8))
#' count_activations(model, input_size = c(3, 8, 8))
#' @export
layer_info <- function(learn, ..., input_size = NULL, depth = NULL, model = NULL) {
  parts <- model_and_inputs(learn, rlang::list2(...), model)
  depth <- as_count(depth, min = 0, null = TRUE)
  found <- trace_layers(parts$model, parts$inputs, input_size)
  counts <- stats::setNames(rep("double", 5), c(count_columns, "output_bytes"))
  types <- c(layer = "character", call = "integer", type = "character", depth = "integer")
  rows <- as_table(found$values, c(types, leaf = "logical", counts))
  shapes <- lapply(found$values[c("input_shape", "output_shape")], new_shapes)
  rows <- tibble::add_column(rows, !!!shapes, .after = "leaf")
  others <- found$values$other_shapes
  if (any(lengths(others) > 0)) {
    rows$other_shapes <- new_shapes(others)
  }
  new_layer_info(roll_up(rows, depth), found$totals)
}

# In `layer_info(model = net, x)`, R puts `x` on the first argument. And an input of the model may
# itself be called `model`.
model_and_inputs <- function(first, inputs, model, arg = rlang::caller_arg(first),
                             call = rlang::caller_env()) {
  if (is.null(model)) {
    return(list(model = as_model(first, arg, call), inputs = inputs))
  }
  is_model <- function(x) is_learner(x) || inherits(x, "torch.nn.modules.module.Module")
  if (!missing(first) && is_model(first)) {
    return(list(model = first, inputs = c(inputs, list(model = model))))
  }
  list(model = as_model(model, call = call), inputs = c(if (!missing(first)) list(first), inputs))
}

trace_layers <- function(model, inputs, input_size, call = rlang::caller_env()) {
  convert <- function(x, name) {
    if (nzchar(name)) as_argument(x, name, call) else as_input(x, model, "...", call)
  }
  named <- rlang::have_name(inputs)
  inputs <- Map(convert, inputs, rlang::names2(inputs))
  several <- is.list(input_size) && !all(vapply(input_size, rlang::is_scalar_atomic, logical(1)))
  sizes <- if (several || is.null(input_size)) input_size else list(input_size)
  sizes <- lapply(sizes, as_counts, "input_size", call)
  call_python(
    "layer_info",
    model = model, args = unname(inputs[!named]), inputs = if (any(named)) inputs[named],
    input_size = if (length(sizes) > 0) unname(sizes), .call = call
  )
}

#' @rdname layer_info
#' @export
count_macs <- function(m, ..., input_size = NULL, model = NULL) {
  parts <- model_and_inputs(m, rlang::list2(...), model)
  trace_layers(parts$model, parts$inputs, input_size)$totals$macs
}

#' @rdname layer_info
#' @export
count_activations <- function(m, ..., input_size = NULL, model = NULL) {
  parts <- model_and_inputs(m, rlang::list2(...), model)
  trace_layers(parts$model, parts$inputs, input_size)$totals$activations
}

count_columns <- c("params", "trainable_params", "macs", "activations")

new_layer_info <- function(rows, totals) {
  new_result(rows, "torchhooks_layer_info", totals = totals, whole = table_signature(rows))
}

table_signature <- function(x) {
  columns <- unclass(x)
  c(list(names(columns)), unname(columns[intersect(c("layer", "call", count_columns), names(x))]))
}

# The tree and the totals are true only of the table as it was made.
is_whole_table <- function(x) identical(attr(x, "whole"), table_signature(x))

# In R as well as in Python, since a saved table must print without Python.
roll_up <- function(rows, depth) {
  if (is.null(depth)) {
    return(rows)
  }
  kept <- which(rows$depth <= depth)
  parent <- kept[findInterval(seq_len(nrow(rows)), kept)]
  for (i in setdiff(which(rows$call == 0), kept)) {
    ancestors <- kept[startsWith(rows$layer[[i]], paste0(rows$layer[kept], "."))]
    parent[[i]] <- c(ancestors[which.max(nchar(rows$layer[ancestors]))], 1L)[[1]]
  }
  rolled <- rows[kept, ]
  for (count in count_columns) {
    rolled[[count]] <- as.vector(rowsum(rows[[count]], parent))
  }
  rolled
}

# A list column with a class, which is what lets write.csv() turn it into text.
new_shapes <- function(x) structure(x, class = c("torchhooks_shapes", "list"))

#' @export
`[.torchhooks_shapes` <- function(x, i) new_shapes(NextMethod())

#' @export
as.character.torchhooks_shapes <- function(x, ...) vapply(unclass(x), shapes_text, character(1))

#' @export
format.torchhooks_shapes <- function(x, ...) as.character(x)

#' @exportS3Method pillar::pillar_shaft
pillar_shaft.torchhooks_shapes <- function(x, ...) pillar::new_pillar_shaft_simple(format(x))

#' @exportS3Method pillar::type_sum
type_sum.torchhooks_shapes <- function(x) "list"

#' @export
print.torchhooks_shapes <- function(x, ...) {
  print(format(x), quote = FALSE)
  invisible(x)
}
