# Starting Python may download torch, so it takes an explicit yes.
use_python <- function() {
  testthat::skip_if_not(Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true", "Python is not enabled")
  torch <- reticulate::import("torch")
  torch$manual_seed(0L)
  torch
}

toys <- function() {
  use_python()
  reticulate::import_from_path("toys_for_r", testthat::test_path("fixtures"))
}

linear <- function(weight) {
  weight <- as.matrix(weight)
  layer <- use_python()$nn$Linear(ncol(weight), nrow(weight), bias = FALSE)
  layer$weight$data <- to_tensor(weight, "float32")
  layer
}

in_place_model <- function() {
  nn <- use_python()$nn
  nn$Sequential(linear(c(1, -2)), nn$ReLU(inplace = TRUE))
}

cached <- function(make) {
  value <- NULL
  function() {
    use_python()
    if (is.null(value)) value <<- make()
    value
  }
}

resnet <- cached(function() load_model("timm/resnet18.a1_in1k"))

minilm <- cached(function() load_model("sentence-transformers/all-MiniLM-L6-v2"))

photos <- cached(function() {
  files <- c(cat = "chelsea.png", coffee = "coffee.png", rocket = "rocket.jpg")
  stats::setNames(file.path(reticulate::import("skimage")$data_dir, files), names(files))
})

saved <- function(name) readRDS(testthat::test_path("fixtures", "results-v1.rds"))[[name]]

in_new_r <- function(fn, ..., env = character()) {
  testthat::skip_if_not_installed("callr")
  callr::r(fn, list(...), env = c(callr::rcmd_safe_env(), env), timeout = 300)
}

no_python <- c(RETICULATE_PYTHON = "/no/such/python")
