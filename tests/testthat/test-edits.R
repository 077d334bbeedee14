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
  model <- gpt2()
  hooks <- hook_outputs(model, layers = "transformer.h.5")
  expected <- with_hooks(hooks, run_model(model, "The capital of France is"))$logits
  other <- function() run_model(model, "The colour of grass is")$logits
  expect_false(identical(other(), expected))
  expect_identical(
    with_hooks(hook_patch(model, names(hooks), activations(hooks)), other()), expected
  )
})

test_that("positions and axis names count from 1, and so do messages", {
  model <- minilm()
  texts <- c("one", "one and two")
  zeroed <- function(...) {
    edit <- hook_ablate(model, "embeddings", ...)
    found <- with_hooks(edit, extract_activations(model, texts, "embeddings"))
    unname(which(found$embeddings[, , 2] == 0, arr.ind = TRUE))
  }
  expect_identical(zeroed(positions = 1), cbind(1:2, 1L))
  expect_identical(zeroed(units = 2, dim = "feature", positions = -1), cbind(1:2, c(3L, 5L)))
  expect_identical(zeroed(positions = list(2, c(1, 4))), cbind(c(2L, 1L, 2L), c(1L, 2L, 4L)))
  expect_warning(zeroed(units = 2), "dimension 2.*the tokens", class = "torchhooks_units_warning")
  expect_no_warning(zeroed(units = 2, dim = 2))
  expect_error(zeroed(positions = 4), "Row 1 has no position 4")
  expect_error(zeroed(positions = 0), "from 1 or back from -1")

  layer <- linear(c(1, -2))
  directly <- function() layer(to_tensor(cbind(1)))
  edit <- hook_ablate(layer, NULL, units = 3)
  expect_error(with_hooks(edit, directly()), "dimension 2, so unit 3")
})

test_that("an extraction patches the same texts, whatever their lengths", {
  model <- minilm()
  texts <- c("one", "one and two and three", "one and two")
  own <- extract_activations(model, texts, c("embeddings", "encoder"))
  patch <- hook_patch(model, "embeddings", own)
  found <- with_hooks(patch, extract_activations(model, texts, "encoder", batch_size = 2))
  expect_equal(found, own["encoder"], tolerance = 1e-5)
})

test_that("one call is edited, and an edit that never fired is a warning but not beside an error", {
  twice <- toys()$Twice()
  ablated <- function(layer) with_hooks(hook_ablate(twice, layer, value = 5), run_model(twice, 7))
  expect_identical(lapply(c("r#1", "r:input#2"), ablated), list(array(4), array(5)))
  expect_warning(ablated("r#3"), "changed nothing", class = "torchhooks_silent_layer_warning")
  expect_warning(with_hooks(hook_ablate(twice, "r"), NULL), "removed before")
  expect_no_warning(expect_error(with_hooks(hook_ablate(twice, "r"), stop("planted")), "planted"))
})
