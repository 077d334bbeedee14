test_that("attaching the package starts no Python and changes no option or seed", {
  found <- in_new_r(function() {
    loadNamespace("reticulate")
    set.seed(1)
    before <- list(options(), .Random.seed)
    library(torchhooks)
    c(reticulate::py_available(), !identical(before, list(options(), .Random.seed)))
  })
  expect_identical(found, c(FALSE, FALSE))
})

test_that("R and Python have one version, and the same names", {
  use_python()
  has_params(linear(1))
  package <- reticulate::import("torchhooks")
  expect_identical(package$`__version__`, format(utils::packageVersion("torchhooks")))
  r_only <- c("autoplot", "local_hooks", "model_overview", "model_report", "with_hooks")
  r_only <- c(r_only, "model_facts<-", "as_pandas")
  lazy <- c("HookCallback", "ActivationStats")
  expect_setequal(setdiff(getNamespaceExports("torchhooks"), package$`__all__`), c(r_only, lazy))
})

test_that("a first hook imports no fastai and writes nothing into the library", {
  use_python()
  found <- in_new_r(function() {
    hooks <- torchhooks::hook_outputs(reticulate::import("torch")$nn$ReLU())
    folder <- system.file("python", package = "torchhooks")
    c(
      reticulate::py_eval("'fastai' in __import__('sys').modules"),
      "__pycache__" %in% basename(list.dirs(folder))
    )
  }, env = c(PYTHONDONTWRITEBYTECODE = ""))
  expect_identical(found, c(FALSE, FALSE))
})

test_that("a Python without torch is named, with what to do", {
  use_python()
  folder <- withr::local_tempdir()
  system2(reticulate::py_exe(), c("-m", "venv", "--without-pip", shQuote(folder)))
  python <- list.files(folder, "^python([.]exe)?$", recursive = TRUE, full.names = TRUE)[[1]]
  error <- in_new_r(
    function() list(tryCatch(torchhooks::to_tensor(1), error = identity)),
    env = c(RETICULATE_PYTHON = python, PYTHONPATH = "")
  )[[1]]
  expect_s3_class(error, "torchhooks_python_error")
  expect_match(conditionMessage(error), paste0(basename(folder), ".*pip install torch"))
})

test_that("dead objects are explained", {
  model <- in_place_model()
  revived <- unserialize(serialize(list(model, hook_outputs(model), Snapshot(model)), NULL))
  expect_error(run_model(revived[[1]], 1), "saveRDS", class = "torchhooks_dead_error")
  expect_error(hook_outputs(revived[1]), class = "torchhooks_dead_error")
  expect_error(activations(revived[[2]]), class = "torchhooks_dead_error")
  expect_error(revived[[2]]$stored, class = "torchhooks_dead_error")
  expect_error(snapshot_restore(revived[[3]], model), class = "torchhooks_dead_error")
  expect_output(print(revived[[2]]), "dead")
})
