test_that("the main job: every leaf of a pretrained ResNet, as R arrays", {
  model <- resnet()
  hooks <- hook_outputs(model, layers = find_layers(model, leaves = TRUE))
  scores <- with_hooks(hooks, run_model(model, photos()))
  values <- activations(hooks)
  expect_identical(class_names(model)[which.max(scores[2, ])], "espresso")
  expect_identical(dim(values$conv1), c(3L, 64L, 112L, 112L))
  expect_lt(min(values$bn1), 0)
  expect_identical(values$act1, pmax(values$bn1, 0))
  expect_identical(values$fc, scores)
  expect_null(values$maxp)
})

test_that("in-place layers, gradients and reuse", {
  model <- in_place_model()
  hooks <- list(hook_output(model[[0]]), hook_output(model[[0]], grad = TRUE))
  with_hooks(hooks, model(to_tensor(cbind(3)))$sum()$backward())
  expect_identical(lapply(hooks, activations), list(cbind(3, -6), cbind(1, 0)))

  twice <- toys()$Twice()
  hook <- hook_output(twice$r)
  with(hook, run_model(twice, c(-1, 3)))
  expect_identical(activations(hook), list(`ReLU#1` = array(c(0, 3)), `ReLU#2` = array(c(0, 2))))
})

test_that("hooks behave as a named collection", {
  model <- in_place_model()
  hooks <- Hooks(list(first = model[[0]], model[[1]]), function(module, input, output, layer) {
    structure(list(layer, output$sum()$item()), class = "mine")
  })
  run_model(model, cbind(3))
  expect_length(hooks, 2)
  expect_named(hooks, c("first", "2"))
  expect_identical(hooks$stored$first, structure(list("first", -3), class = "mine"))
  expect_identical(hooks[[2]]$stored, hooks[["2"]]$stored)
  expect_identical(lapply(hooks, function(hook) hook$stored), hooks$stored)
  expect_identical(hooks$first$stored, hooks$stored$first)
  expect_error(hooks[[3]], "at most 2")
  hooks$remove()
  expect_identical(nrow(list_hooks(model)), 0L)
})

test_that("printing shows what is held", {
  model <- toys()$Nested()
  hooks <- hook_outputs(model)
  expect_output(print(hooks), "1 layer, active\n  \\(model\\)  nothing captured")
  with_hooks(hooks, run_model(model, array(1, c(1, 2, 4, 4))))
  expect_output(print(hooks), "removed\n  \\(model\\)  1x2x4x4, 1x2")
  expect_output(print(activations(hooks)), "(model)$pooled  1x2", fixed = TRUE)
})

test_that("a tensor that R holds never changes", {
  layer <- use_python()$nn$Tanh()
  hook <- local_hooks(hook_output(layer))
  ways <- list(
    function() hook$stored,
    function() hook$stored[1:10],
    function() reticulate::py_call(reticulate::py_get_attr(hook$stored, "numpy")),
    function() hook$stored$numpy(),
    function() activations(hook)
  )
  for (hold in ways) {
    run_model(layer, numeric(1e5))
    held <- hold()
    gc() # or a forgotten reference to the tensor would protect it
    for (i in 1:3) run_model(layer, rep(1, 1e5))
    expect_identical(max(abs(to_array(list(held))[[1]])), 0)
  }
})

test_that("mistakes are named", {
  model <- in_place_model()
  expect_error(
    hook_outputs(resnet(), layers = "layr4"), "'layer4'", class = "torchhooks_layer_error"
  )
  expect_error(hook_outputs(use_python()$jit$script(model)), "TorchScript")
  expect_error(hook_outputs(model, detach = "yes"), "`detach` must be TRUE or FALSE")
  expect_error(Hook(model, "mean"), "`hook_func` must be a function")
  expect_error(activations(hook_outputs(model)), "has not run", class = "torchhooks_capture_error")
})
