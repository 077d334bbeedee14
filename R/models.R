#' Seed all random numbers
#'
#' Seeds R, Python, NumPy and torch. That makes random weights, a new head, shuffling and sampling
#' repeatable; [set.seed()] alone affects none of these.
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

#' Run a model
#'
#' Runs in eval mode, without gradients and without compiled code. Afterwards the model's modes
#' and buffers, the random state and the input are as they were, also after an error.
#'
#' @param model A torch module or a Learner.
#' @param x The input: an array, numeric data frame or tensor with one row per sample; a list of
#'   those as positional or, if named, keyword arguments; a data loader; paths, a folder or
#'   sentences for a pretrained model; or what [as_images()], [as_texts()], [as_sounds()] or
#'   [as_rows()] describe. See [torchhooks-package].
#' @param batch_size Rows per forward pass. By default all rows go in one, or for a data loader
#'   as many as it serves at a time.
#' @param progress Whether to show a progress bar. It is never shown while knitting.
#' @param max_bytes The largest result allowed, in bytes. A larger result is refused by the time the
#'   first batch has run. By default, a quarter of the memory of the machine or container, as R's
#'   doubles take twice as much again.
#' @returns The output as an array, or as a list of arrays if it is nested, with the input's row
#'   names. For sentences of unequal length it has what the model computed at the padded positions,
#'   and `NA` where it computed nothing; [token_table()] lists the real tokens, and
#'   [extract_activations()] keeps only their values. A torchvision detector gives a list with a
#'   member for each picture.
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
#' @param pattern Paths or globs: `*` stays within a segment and `**` crosses segments. By default,
#'   all layers at any depth. A suffix that names a part or a call, as in `"**:input"`, is kept in
#'   the result. `"(blocks)"` shows which modules are taken for the model's repeated blocks.
#' @param type Class names, such as `"Conv2d"`. Subclasses count.
#' @param leaves If `TRUE`, only layers without children.
#' @param trainable `TRUE` keeps layers with some parameter that trains, and `FALSE` those with
#'   parameters of which none does.
#' @returns The layers' paths in the order they are defined, to be used as `layers` elsewhere.
#'   Blocks are in call order, if a forward pass on a made-up row reveals that order.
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
