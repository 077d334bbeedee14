#' Output sizes of a model
#'
#' These run one made-up sample through the model, which is left as it was. The first
#' convolution, `Linear`, `Embedding` or recurrent layer decides the input's type and width.
#'
#' @param m A torch module or a Learner.
#' @param model Another name for `m`. If you use it, name the other arguments too.
#' @param size The dimensions that the first layer leaves free: the sides for a convolution, the
#'   length for an embedding or recurrent layer, and any leading dimensions for a `Linear`. If it
#'   is left out, they are 64 each (none for a `Linear`), or the image size that the model insists
#'   on.
#' @returns `dummy_eval()` returns the output as a tensor. `model_sizes()` returns a named list of
#'   integer vectors: the shape of the first tensor that each call of a child returns.
#'   `num_features_model()` returns the number of channels or features of the output.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Conv2d(3L, 8L, 3L), nn$MaxPool2d(2L))
#' model_sizes(model, size = list(32, 32))
#' dummy_eval(model)$shape
#' num_features_model(model)
#' @export
model_sizes <- function(m, size = list(64, 64), model = NULL) {
  m <- or_model(m, model)
  call_python("model_sizes", m = as_model(m), size = if (!missing(size)) as_counts(size))
}

#' @rdname model_sizes
#' @export
dummy_eval <- function(m, size = list(64, 64), model = NULL) {
  m <- or_model(m, model)
  call_python(
    "dummy_eval",
    m = as_model(m), size = if (!missing(size)) as_counts(size), .live = TRUE
  )
}

#' @rdname model_sizes
#' @export
num_features_model <- function(m, model = NULL) {
  m <- or_model(m, model)
  call_python("num_features_model", m = as_model(m))
}

#' Count parameters
#'
#' A parameter that is shared or tied counts once. The weights of quantised layers count too.
#'
#' @param m A torch module or a Learner.
#' @param model Another name for `m`. If you use it, name the other arguments too.
#' @param trainable_only If `TRUE`, leave out frozen parameters.
#' @returns `count_params()` returns a number and `has_params()` `TRUE` or `FALSE`. `total_params()`
#'   returns a list of `params`, the number, and `trainable`, whether any of them trains.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' count_params(nn$LSTM(2L, 3L))
#' total_params(nn$Linear(3L, 2L))
#' has_params(nn$ReLU())
#' @export
count_params <- function(m, trainable_only = FALSE, model = NULL) {
  m <- or_model(m, model)
  call_python("count_params", m = as_model(m), trainable_only = as_flag(trainable_only))
}

#' @rdname count_params
#' @export
total_params <- function(m, model = NULL) {
  m <- or_model(m, model)
  call_python("total_params", m = as_model(m))
}

#' @rdname count_params
#' @export
has_params <- function(m, model = NULL) {
  m <- or_model(m, model)
  call_python("has_params", m = as_model(m))
}
