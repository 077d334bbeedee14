test_that("scoped hooks go, also after an error", {
  model <- in_place_model()
  hooks <- hook_outputs(model)
  expect_error(with_hooks(hooks, stop("planted")), "planted")
  local({
    local_hooks(Hooks(model, function(...) NULL))
    expect_identical(list_hooks(model)$kind, c("function", "function"))
  })
  expect_identical(nrow(list_hooks(model)), 0L)
})

test_that("a removed hook is refused, as it would silently do nothing", {
  layer <- linear(2)
  edit <- hook_ablate(layer, NULL)
  expect_identical(with_hooks(edit, run_model(layer, 3)), array(0))
  expect_error(with_hooks(edit, run_model(layer, 3)), "has been removed")
})

test_that("dropped hooks remove themselves", {
  model <- in_place_model()
  for (i in 1:3) hook_outputs(model)
  gc()
  expect_identical(nrow(list_hooks(model)), 0L)
  expect_length(model$`_forward_pre_hooks`, 0)
})

test_that("removing a hook frees the frame that holds it", {
  model <- in_place_model()
  freed <- new.env()
  (function() {
    reg.finalizer(environment(), function(frame) freed$yes <- TRUE)
    hook <- Hook(model, function(...) NULL)
    remove_hooks(hook)
    NULL
  })()
  for (i in 1:3) gc()
  expect_true(freed$yes)
})

test_that("pause, resume and reset", {
  layer <- linear(2)
  hook <- local_hooks(hook_output(layer))
  run_model(layer, 1)
  pause_hooks(layer)
  run_model(layer, 2)
  expect_identical(list(list_hooks(layer)$paused, activations(hook)), list(TRUE, array(2)))
  run_model(layer, list(input = 3))
  resume_hooks(list(hook))
  run_model(layer, 4)
  expect_identical(activations(hook), array(8))
  expect_null(reset_hooks(hook)$stored)
})
