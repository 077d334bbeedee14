the <- new.env(parent = emptyenv())

.onLoad <- function(libname, pkgname) {
  reticulate::py_require(c("torch>=2.6", "numpy", "tqdm"), python_version = ">=3.10")
  if (reticulate::py_available() && reticulate::py_eval(has_fastcore)) {
    mend_fastcore()
  } else {
    setHook("reticulate::fastcore.meta::load", mend_fastcore)
  }
  # Loading ggplot2 takes longer than everything else here, so it waits for the first plot.
  delayedAssign("autoplot", ggplot2::autoplot, assign.env = topenv())
}

# Lets `reticulate::PyClass()` inherit from fastai's Module, whose metaclass looks for an argument
# `self` that the wrappers of R functions do not have.
mend_fastcore <- function() {
  script <- system.file("python", "torchhooks", "bridge", "fastcore.py", package = "torchhooks")
  reticulate::import("runpy", convert = FALSE)$run_path(script)["mend"]()
}

has_fastcore <- "'fastcore.meta' in __import__('sys').modules"

# The Python module that takes every call, imported on first use.
bridge <- function(call = rlang::caller_env()) {
  if (is.null(the$bridge)) {
    the$bridge <- tryCatch(import_bridge(), error = function(error) abort_start(error, call))
    reticulate::register_class_filter(exception_classes)
    the$bridge$connect(reticulate::r_to_py(hold_python_warning, convert = TRUE))
    the$call <- the$bridge$call
    the$leave_r <- the$bridge$leave_r
  }
  the$bridge
}

import_bridge <- function() {
  folder <- system.file("python", "torchhooks", package = "torchhooks", mustWork = TRUE)
  script <- file.path(folder, "bridge", "boot.py")
  reticulate::import("runpy", convert = FALSE)$run_path(script)["boot"](folder)
}

abort_start <- function(error, call) {
  if (!reticulate::py_available()) {
    abort_torchhooks("python", "Python could not be started.", parent = error, call = call)
  }
  python <- reticulate::py_exe()
  abort_torchhooks(
    "python",
    c(
      paste0("torchhooks needs torch and numpy, and cannot load them in the Python at ", python),
      x = sub("\n.*", "", conditionMessage(error)),
      i = paste0("Install them there: ", python, " -m pip install torch numpy"),
      i = "Or restart R and run `Sys.setenv(RETICULATE_PYTHON = \"managed\")` first."
    ),
    call = call
  )
}

# Calls a Python function, with named arguments. With `.live`, tensors in the result stay tensors.
call_python <- function(.name, ..., .live = FALSE, .call = rlang::caller_env()) {
  args <- rlang::list2(...)
  bridge(.call)
  check_alive(args, .call)
  check_that(length(args) == 0 || rlang::is_named(args), "named options", args, "...", .call)
  run <- function() {
    outcome <- reticulate::py_call(the$call, .name, if (length(args) > 0) args, .live)
    reticulate::py_to_r(outcome)
  }
  outcome <- run()
  while (outcome[[1]] == "error" && request_packages(outcome[[2]]$packages)) {
    outcome <- run()
  }
  relay_warnings(outcome[[3]])
  switch(outcome[[1]],
    ok = unpack(outcome[[2]]),
    interrupt = allowInterrupts(rlang::interrupt()),
    abort_failure(outcome[[2]], .call)
  )
}

optional_packages <- function() {
  file <- system.file("python", "torchhooks", "optional.txt", package = "torchhooks")
  utils::read.table(file, col.names = c("feature", "requirement"))
}

package_name <- function(requirement) {
  chartr("-", "_", tolower(sub("[^[:alnum:]_-].*", "", requirement)))
}

# Asks reticulate once for each optional package, and for the others of its feature, since
# transformers notes what is missing when it is first imported. TRUE if there was a new one.
request_packages <- function(packages) {
  packages <- setdiff(unlist(packages), the$requested)
  the$requested <- c(the$requested, packages)
  optional <- optional_packages()
  features <- optional$feature[package_name(optional$requirement) %in% package_name(packages)]
  wanted <- c(optional$requirement[optional$feature %in% features], packages)
  # reticulate refuses them all if one is already asked for in other words.
  known <- package_name(reticulate::py_require()$packages)
  new <- wanted[!duplicated(package_name(wanted)) & !package_name(wanted) %in% known]
  if (length(new) == 0) {
    return(FALSE)
  }
  reticulate::py_require(new)
  if (reticulate::py_available()) {
    reticulate::import("importlib")$invalidate_caches()
  }
  TRUE
}

is_python <- function(x) inherits(x, "python.builtin.object")

check_alive <- function(x, call = rlang::caller_env(), depth = 0) {
  if (is_python(x)) {
    if (reticulate::py_is_null_xptr(x)) {
      abort_torchhooks("dead", dead_message, call = call)
    }
  } else if (is.list(x)) {
    check_that(depth <= most_levels + 1, "nested less deeply", x, "...", call)
    for (member in x) {
      if (is.recursive(member)) check_alive(member, call, depth + 1)
    }
  }
}

dead_message <- c(
  "This model, hook or other Python object no longer exists.",
  i = "They do not survive `saveRDS()`, a cached knitr chunk or a move to another R process.",
  i = "Make it again here. To keep a model's weights, use `snapshot_save()`."
)
