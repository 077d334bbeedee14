test_that("freezing selects, and returns the model invisibly", {
  nn <- use_python()$nn
  model <- nn$Sequential(nn$BatchNorm1d(1L), nn$Linear(1L, 1L))
  expect_invisible(freeze(model, except = "1"))
  model$train()(to_tensor(cbind(c(4, 6))))
  expect_identical(to_array(model[[0]]$running_mean), array(0))
  expect_identical(count_params(unfreeze(model, bias = FALSE), trainable_only = TRUE), 3)
})

test_that("parameter lists can be given to an optimizer", {
  torch <- use_python()
  model <- torch$nn$LSTM(1L, 1L)
  expect_named(named_parameters(model, "_hh", "p"), c("p.weight_hh_l0", "p.bias_hh_l0"))
  weights <- weight_parameters(model)
  for (chosen in list(weights, c(bias_parameters(model)[1], weights[1]))) {
    expect_length(torch$optim$SGD(chosen, 0.1)$param_groups[[1]]$params, 2)
  }
  expect_output(print(weight_parameters(model)), "weight_ih_l0  4x1")
})

test_that("devices are strings, and bad moves are refused", {
  layer <- linear(2)
  expect_identical(switch_device(layer, "cpu", device(layer)), "cpu")
  expect_null(device(use_python()$nn$ReLU()))
  expect_error(switch_device(layer, "cpu", stop("planted")), "planted")
  expect_error(switch_device(layer, "meta", NULL), class = "torchhooks_state_error")
  expect_identical(run_model(layer, 1), array(2))
})
