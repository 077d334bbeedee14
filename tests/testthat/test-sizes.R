test_that("sizes come back as integers, and `size` adapts or is checked", {
  nn <- use_python()$nn
  model <- nn$Sequential(nn$Conv2d(3L, 4L, 3L), nn$Flatten())
  expect_identical(model_sizes(model, list(5, 6)), list(`0` = c(1L, 4L, 3L, 4L), `1` = c(1L, 48L)))
  expect_identical(model_sizes(nn$Linear(3L, 2L)), list(`(model)` = c(1L, 2L)))
  expect_identical(dim(to_array(dummy_eval(nn$Conv1d(1L, 2L, 1L)))), c(1L, 2L, 64L))
  expect_identical(num_features_model(model[[0]]), 4)
  expect_error(model_sizes(model, c(2.5, 3)), "whole numbers", class = "torchhooks_argument_error")
  expect_error(model_sizes(model, c(2, 2)), "'0'.*1x3x2x2", class = "torchhooks_shape_error")
})

test_that("counts are doubles that do not wrap", {
  big <- use_python()$nn$Linear(60000L, 50000L, bias = FALSE, device = "meta")
  expect_identical(total_params(big), list(params = 3e9, trainable = TRUE))
  expect_identical(c(count_params(big), count_macs(big), sum(layer_info(big)$params)), rep(3e9, 3))
  expect_true(has_params(big))
})

test_that("find_layers() always gives a character vector", {
  model <- in_place_model()
  expect_identical(find_layers(model, type = "ReLU"), "1")
  expect_identical(find_layers(model, type = "Conv2d"), character())
})
