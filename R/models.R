#' Load a pretrained model
#'
#' Loads a timm or transformers model in eval mode. It is downloaded from huggingface.co on first
#' use, and then cached by those libraries. Code that comes with a model is never run. Weights
#' in the old `.bin` format are pickles, which torch opens safely only from version 2.10.
#'
#' @section Precision:
#' On the CPU a model is loaded in float32, whatever its files hold, since values in half precision
#' move by about 1% with the batch size. It keeps the files' precision if you pass
#' `dtype = "auto"`, on a GPU, and with a warning if float32 would take more than three quarters of
#' the memory. Printing the model shows which it has.
#'
#' @param name A model's name on the Hugging Face hub, such as `"timm/resnet18.a1_in1k"`, or a
#'   folder that holds one.
#' @param ... Named options for timm's `create_model()` or transformers' `from_pretrained()`, such
#'   as `num_classes = 2`, `dtype = "bfloat16"` or `device_map = "auto"`. `revision`, `token`,
#'   `cache_dir` and `local_files_only` work for both, and also apply to the model's preprocessing.
#' @param device Where to put the model, such as `"cuda"`. With `"meta"` it is built from its
#'   configuration without fetching the weights, which is enough for [layer_info()].
#' @param progress Whether to show the progress of downloads. It is never shown while knitting.
#' @param pretrained If `FALSE`, the model has random weights, and others at each call: the usual
#'   control in a comparison. [set_seed()] makes them repeatable.
#' @param model A torch module or a Learner.
#' @returns `load_model()` returns the torch module. `class_names()` returns the names of a
#'   classifier's classes in output order, or `NULL` if it has none.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("timm/resnet18.a1_in1k")
#' head(class_names(model))
#' @export
load_model <- function(name, ..., device = NULL, progress = interactive(), pretrained = TRUE) {
  options <- rlang::list2(...)
  check_that(rlang::is_dictionaryish(options), "named options", options, "...", environment())
  request_packages("transformers")
  model <- call_python(
    "load_model",
    name = as_path(name), device = as_device(device), progress = as_progress(progress),
    pretrained = as_flag(pretrained), !!!lapply(options, as_option),
    .live = TRUE
  )
  class(model) <- c("torchhooks_model", class(model))
  model
}

# A named vector, such as a `device_map`, is a dictionary.
as_option <- function(x) {
  if (is_whole(x, -Inf)) {
    storage.mode(x) <- "integer"
  }
  if (is.atomic(x) && !is.null(names(x)) && length(x) > 1) as.list(x) else x
}

#' @export
print.torchhooks_model <- function(x, ...) {
  NextMethod()
  if (!reticulate::py_is_null_xptr(x)) {
    writeLines(call_python("heading", model = x))
  }
  invisible(x)
}

#' Seed all random numbers
#'
#' Seeds R, Python, NumPy and torch. That makes random weights, a new head, shuffling and sampling
#' repeatable; [set.seed()] alone reaches none of these.
#'
#' @param seed A whole number.
#' @returns `NULL`, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' set_seed(1)
#' control <- load_model("timm/resnet18.a1_in1k", pretrained = FALSE)
#' @export
set_seed <- function(seed) {
  ok <- is_whole(seed, -Inf) && length(seed) == 1
  check_that(ok, "a whole number", seed, "seed", environment())
  call_python("set_seed", seed = as.integer(seed))
  set.seed(seed)
}

as_device <- function(x, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  if (is_python(x)) x else as_string(x, null = TRUE, arg, call)
}

#' @rdname load_model
#' @export
class_names <- function(model) unlist(call_python("class_names", model = as_model(model)))

#' Run a model
#'
#' Runs in eval mode, without gradients and without compiled code. Afterwards the model's modes
#' and buffers, the random state and the input are as they were, also after an error.
#'
#' @param model A torch module or a Learner.
#' @param x The input: an array, numeric data frame or tensor with one row per sample; a list of
#'   those as positional or, if named, keyword arguments; a data loader; paths, a folder or
#'   sentences for a pretrained model; or what [as_images()], [as_texts()] or [as_sounds()]
#'   describe. See [torchhooks-package].
#' @param batch_size Rows per forward pass. By default all rows go in one, or for a data loader
#'   as many as it serves at a time.
#' @param progress Whether to show a progress bar. It is never shown while knitting.
#' @param max_bytes A larger result is refused by the first batch. By default, a quarter of the
#'   memory of the machine or container, as R's doubles take twice as much again.
#' @returns The output as an array, or as a list of arrays if it is nested, with the input's row
#'   names. For sentences of unequal length it has what the model computed at the padded positions,
#'   and `NA` where it computed nothing; [token_table()] tells the real ones, and
#'   [extract_activations()] keeps those alone. A torchvision detector gives a list with a member
#'   for each picture.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' run_model(nn$Linear(4L, 2L), iris[1:3, 1:4])
#' @export
run_model <- function(model, x, batch_size = NULL, max_bytes = NULL, progress = interactive()) {
  found <- call_python(
    "run_model",
    model = as_model(model), x = as_input(x, model), batch_size = as_count(batch_size, null = TRUE),
    max_bytes = as_bytes(max_bytes), row_names = input_row_names(x),
    progress = as_progress(progress)
  )
  with_tokens(named_values(found)[[1]], found)
}

#' Find layers by name, type or state
#'
#' @param model A torch module or a Learner.
#' @param pattern Paths or globs: `*` stays within a segment and `**` crosses segments. By
#'   default, all layers at any depth. A part or call, as in `"**:input"`, is kept.
#' @param type Class names, such as `"Conv2d"`. Subclasses count.
#' @param leaves If `TRUE`, only layers without children.
#' @param trainable `TRUE` keeps layers with some parameter that trains, and `FALSE` those with
#'   parameters of which none does.
#' @returns The layers' paths in the order they are defined, to be used as `layers` elsewhere.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Sequential(nn$Linear(4L, 3L), nn$ReLU()), nn$Linear(3L, 1L))
#' find_layers(model, type = "Linear")
#' find_layers(model, "0.*")
#' @export
find_layers <- function(model, pattern = NULL, type = NULL, leaves = FALSE, trainable = NULL) {
  found <- call_python(
    "find_layers",
    model = as_model(model), pattern = as_strings(pattern), type = as_strings(type),
    leaves = as_flag(leaves), trainable = if (!is.null(trainable)) as_flag(trainable)
  )
  as.character(found)
}
