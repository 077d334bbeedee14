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

gpt2 <- cached(function() load_model("distilbert/distilgpt2"))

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

hooked <- function(way, fn, env = parent.frame()) {
  model <- toys()$Careful(linear(2))
  local_hooks(Hooks(model, function(...) fn(), is_forward = way != "backward"), env)
  model
}

expect_left_clean <- function(model) {
  testthat::expect_identical(
    list(model$cleaned, model$training, use_python()$is_grad_enabled()), list(1L, TRUE, TRUE)
  )
}

iris_learner <- function(env = parent.frame()) {
  use_python()
  folder <- withr::local_tempdir(.local_envir = env)
  tabular <- reticulate::import("fastai.tabular.all")
  data <- transform(iris, Wide = factor(ifelse(iris$Sepal.Width > 3, "yes", "no")))
  loaders <- tabular$TabularDataLoaders$from_df(
    as_pandas(data),
    path = folder, procs = list(tabular$Categorify),
    cat_names = list("Wide"), cont_names = names(iris)[1:4], y_names = "Species", bs = 12L
  )
  learn <- tabular$tabular_learner(loaders, layers = list(8L))
  learn$remove_cb(learn$progress)
  learn$logger <- tabular$noop
  list(learn = learn, data = data)
}

encoder <- function() {
  nn <- use_python()$nn
  nn$TransformerEncoder(nn$TransformerEncoderLayer(4L, 2L, 6L, batch_first = TRUE), 2L)
}

summing <- function() linear(rbind(1:4, 4:1))

flower_model <- function() {
  nn <- use_python()$nn
  nn$Sequential(nn$Linear(4L, 6L), nn$Tanh(), nn$Linear(6L, 3L))
}

small_gpt2 <- function() {
  use_python()
  load_model("distilbert/distilgpt2", pretrained = FALSE, n_layer = 4L, n_embd = 16L, n_head = 2L)
}
