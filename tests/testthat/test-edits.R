test_that("units and dimensions start at 1", {
  layer <- linear(c(1, -2))
  ablated <- function(...) {
    with_hooks(hook_ablate(layer, NULL, ...), run_model(layer, cbind(c(1, 3))))
  }
  expect_identical(ablated(units = 1), cbind(0, c(-2, -6)))
  expect_identical(ablated(units = 2, dim = -1, value = "mean"), cbind(c(1, 3), -4))
  expect_identical(ablated(units = 2, dim = 1, value = 9), rbind(c(1, -2), 9))
  expect_error(ablated(units = 3), "unit 3 is out of range", class = "torchhooks_shape_error")
  expect_error(ablated(units = 0), "at least 1")
})

test_that("an edit returns a tensor or an array, which is never written to", {
  model <- in_place_model()
  replacement <- cbind(-1, 5)
  edited <- function(fn) with_hooks(hook_edit(model, "0", fn), run_model(model, cbind(3)))
  expect_identical(edited(function(value) -value), cbind(0, 6))
  expect_identical(edited(function(value) replacement), cbind(0, 5))
  expect_identical(replacement, cbind(-1, 5))
  expect_error(edited(function(value) 1:3), "layer '0' has shape 3")
  expect_error(edited(function(value) cbind(NA, 1)), "layer '0'.*is NA")
})

test_that("a patch may have padding where it is not used", {
  layer <- linear(c(1, -2))
  patched <- function(units) {
    with_hooks(hook_patch(layer, NULL, cbind(7, NA), units), run_model(layer, cbind(1)))
  }
  expect_identical(patched(1), cbind(7, -2))
  expect_error(patched(2), "padding")
})

test_that("patching the last block reproduces the other prompt exactly", {
  use_python()
  model <- load_model("distilbert/distilgpt2")
  hooks <- hook_outputs(model, layers = "transformer.h.5")
  expected <- with_hooks(hooks, run_model(model, "The capital of France is"))$logits
  other <- function() run_model(model, "The colour of grass is")$logits
  expect_false(identical(other(), expected))
  expect_identical(
    with_hooks(hook_patch(model, names(hooks), activations(hooks)), other()), expected
  )
})
