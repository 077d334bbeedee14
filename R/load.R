#' Load a pretrained model, or your own
#'
#' Loads a model in eval mode: a timm or transformers model by its name, or your own from its files.
#' A model is downloaded from huggingface.co on first use, and then cached by those libraries. If
#' `name` is an existing file, huggingface.co is never searched. `vignette("own-model")` goes
#' through an example.
#'
#' @section Your own files:
#' | `name` | Also give |
#' |---|---|
#' | Weights: `.pt`, `.pth`, `.ckpt`, `.safetensors` | `architecture`, and any `source` and `args` |
#' | A whole model from `torch.save(model)` | `trust = TRUE`, and `source` for its own classes |
#' | fastai's `export.pkl`, which gives the Learner | `trust = TRUE` |
#' | A program from `torch.export`, `.pt2` | `trust = TRUE` |
#' | The folder of a PEFT adapter, such as LoRA | `architecture`, if it names no base model |
#'
#' Weights are found inside a training checkpoint, and under the prefixes that `DataParallel`,
#' `torch.compile` and Lightning add. They are loaded whole or not at all: missing, extra or
#' misshapen ones are an error that lists them. If several sets fit, such as a model and its moving
#' average, `part` must choose. A LightningModule gets the hyperparameters of its checkpoint.
#'
#' An exported program has its layers under their own names. It takes inputs of the sizes that it
#' was exported for. It also takes any number of rows, if rows are the first dimension and a trial
#' shows that their number does not change the results. An adapter's layers are put inside its base
#' model, whose own layers keep their names.
#'
#' @section torchvision:
#' With an `architecture` such as `"torchvision.models.resnet50"`, the model takes picture files,
#' prepared as for torchvision's weights, and has their class names unless its head differs in size.
#' Printing it says which weights those are. `args = list(weights = "IMAGENET1K_V1")` chooses
#' weights other than the default, and [as_images()] overrides the preprocessing. Without `name`,
#' torchvision downloads the weights.
#'
#' @section What is run:
#' `source` is run as Python code, as an import would. Code that comes with a model from the hub is
#' never run. A file that holds more than tensors and plain values is a *pickle*, and opening it
#' runs any code that its author put there. It is refused unless `trust = TRUE`. Below version 2.10,
#' torch has known flaws in that check, so with those versions keep to `.safetensors` for files of
#' unknown origin.
#'
#' @section Precision:
#' On the CPU a model from the hub is loaded in float32, whatever its files hold, since values in
#' half precision move by about 1% with the batch size. The model keeps the files' precision in
#' three cases: if you pass `dtype = "auto"`, on a GPU, or (with a warning) if float32 would take
#' more than three quarters of the memory. Your own weights get the type of their architecture, but
#' doubles stay doubles. Printing the model shows its precision.
#'
#' @param name A model's name on the Hugging Face hub, such as `"timm/resnet18.a1_in1k"`, a folder
#'   that holds such a model or an adapter, or a file.
#' @param ... Named options for timm's `create_model()` or transformers' `from_pretrained()`, such
#'   as `num_classes = 2`, `dtype = "bfloat16"` or `device_map = "auto"`. `revision`, `token`,
#'   `cache_dir` and `local_files_only` work for both, and also apply to the model's preprocessing.
#'   For a file, only `dtype` applies.
#' @param device Where to put the model, such as `"cuda"`. With `"meta"` it is built from its
#'   configuration without fetching the weights, which is enough for [layer_info()].
#' @param progress Whether to show the progress of downloads. It is never shown while knitting.
#' @param pretrained If `FALSE`, the model has random weights, which differ at each call. That is
#'   the usual control in a comparison. [set_seed()] makes them repeatable.
#' @param source The Python file that defines the model. It may import the files beside it.
#' @param architecture What the weights go into: the name of a class or function in `source`, a full
#'   name such as `"torchvision.models.alexnet"`, a Python class, or a module that is already built,
#'   which is copied.
#' @param args A list of the architecture's arguments, by name or in order. Whole numbers become
#'   integers unless a float is declared. A vector of several values becomes a Python list; write
#'   `list(8)` for a list of one.
#' @param trust Whether to open a file that can run code.
#' @param part Which of a checkpoint's entries or prefixes to load, such as `"ema"`.
#' @param model A torch module or a Learner.
#' @returns `load_model()` returns the torch module, or the Learner. `class_names()` returns the
#'   names of a classifier's classes in output order, or `NULL` if it has none.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("timm/resnet18.a1_in1k")
#' head(class_names(model))
#'
#' torch <- reticulate::import("torch")
#' weights <- tempfile(fileext = ".pt")
#' torch$save(torch$nn$Linear(4L, 3L)$state_dict(), weights)
#' load_model(weights, architecture = "torch.nn.Linear", args = list(4, 3))
#' @export
load_model <- function(name = NULL, ..., device = NULL, progress = interactive(), pretrained = TRUE,
                       source = NULL, architecture = NULL, args = list(), trust = FALSE,
                       part = NULL) {
  call <- environment()
  options <- rlang::list2(...)
  check_that(rlang::is_dictionaryish(options), "named options", options, "...", call)
  name <- as_path(name, null = !is.null(architecture))
  ok <- rlang::is_bare_list(args) && (is.null(names(args)) || rlang::is_dictionaryish(args))
  check_that(ok, "a list that is named throughout or not at all", args, "args", call)
  ok <- is.null(architecture) || is_python(architecture) || rlang::is_string(architecture)
  check_that(ok, "a name, a Python class or a module", architecture, "architecture", call)
  if (!is.null(name) && !utils::file_test("-f", name)) {
    request_packages("transformers")
  }
  model <- call_python(
    "load_model",
    name = name, device = as_device(device), progress = as_progress(progress),
    pretrained = as_flag(pretrained), source = as_path(source, null = TRUE),
    architecture = architecture, args = as_constructor_argument(args, call),
    trust = as_flag(trust), part = as_string(part, null = TRUE), !!!lapply(options, as_option),
    .live = TRUE
  )
  class(model) <- union("torchhooks_model", class(model))
  model
}

as_constructor_argument <- function(x, call) {
  if (rlang::is_bare_list(x)) {
    return(lapply(x, as_constructor_argument, call))
  }
  if (is.atomic(x)) {
    check_that(!anyNA(x), "free of missing values; Python's None is NULL", x, "args", call)
  }
  if (is.atomic(x) && is.null(dim(x))) as_option(if (is.factor(x)) as.character(x) else x) else x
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

#' @rdname load_model
#' @export
class_names <- function(model) unlist(call_python("class_names", model = as_model(model)))
