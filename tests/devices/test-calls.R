# Calls from R on a device, against the CPU's results. See conftest.py.
library(torchhooks)
local_edition(3)

torch <- reticulate::import("torch")
stand_in <- reticulate::import_from_path("stand_in", ".")
is_real <- nzchar(Sys.getenv("TORCHHOOKS_DEVICE"))
name <- if (is_real) Sys.getenv("TORCHHOOKS_DEVICE") else stand_in$register()
torch$backends$cudnn$allow_tf32 <- FALSE

new_model <- function() {
  set_seed(1)
  nn <- torch$nn
  nn$Sequential(nn$Linear(4L, 6L), nn$ReLU(inplace = TRUE), nn$Linear(6L, 3L))
}

# R's numbers are all doubles, so the stand-in is made to lack them, as Apple's MPS does.
expect_like_cpu <- function(job) {
  expected <- job(new_model())
  model <- new_model()$to(name)
  if (is_real) {
    return(testthat::expect_equal(job(model), expected, tolerance = 1e-4))
  }
  block <- stand_in$without_float64()
  uses <- reticulate::py_call(block$`__enter__`)
  withr::defer(block$`__exit__`(NULL, NULL, NULL))
  testthat::expect_equal(job(model), expected, tolerance = 1e-4)
  testthat::expect_length(reticulate::py_to_r(uses), 0)
}

x <- iris[1:4]

test_that("values come back from the device, and through a store", {
  expect_identical(as.character(device(new_model()$to(name))), paste0(name, ":0"))
  expect_like_cpu(function(model) {
    with_hooks(hooks <- hook_outputs(model), list(run_model(model, x), activations(hooks)))
  })
  expect_like_cpu(function(model) {
    read_activations(extract_activations(model, x, c("0", "2"), path = withr::local_tempdir()))
  })
})

test_that("R functions edit, pool and score values on the device", {
  expect_like_cpu(function(model) {
    local_hooks(hook_edit(model, "0", function(value) sqrt(abs(to_array(value)))))
    local_hooks(hook_edit(model, "1", function(value) value * matrix(1:6 / 2, 1)))
    local_hooks(hook_steer(model, "2", c(0.5, 1, 2)))
    extract_activations(model, x, "2", function(value) rowSums(to_array(value)))
  })
  expect_like_cpu(function(model) layer_gradients(model, x, "0", function(output) output[, 2]^2))
  expect_like_cpu(function(model) attribution(model, x, 1, "integrated_gradients"))
})

test_that("an R function gets gradients, which autograd would send from another thread", {
  expect_like_cpu(function(model) {
    hook <- Hook(model[[0]], function(module, input, output) to_array(output[[1]]), FALSE)
    optimizer <- torch$optim$SGD(model$parameters(), lr = 0.1)
    runner <- Runner(model, "cross_entropy", optimizer)
    history <- with_hooks(hook, run_batches(runner, x, iris$Species))
    list(history$loss, activations(hook))
  })
})
