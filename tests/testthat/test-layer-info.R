resnet_table <- function() {
  readRDS(system.file("extdata", "resnet18-layers.rds", package = "torchhooks"))
}

test_that("the table has the documented columns, and sums to the totals", {
  info <- layer_info(resnet(), input_size = c(3, 224, 224))
  expect_named(info, c(
    "layer", "call", "type", "depth", "leaf", "input_shape", "output_shape", "params",
    "trainable_params", "macs", "activations", "output_bytes"
  ))
  expect_identical(info$output_shape[[2]], c(1L, 64L, 112L, 112L))
  expect_identical(c(sum(info$params), sum(info$macs)), c(11689512, 1814073344))
  expect_identical(count_activations(resnet(), photos()[1]), sum(info$activations))
  expect_equal(info, resnet_table())
})

test_that("R prints what Python prints", {
  for (width in c(100, 50)) {
    expect_identical(
      utils::capture.output(print(resnet_table(), depth = 2, width = width)),
      readLines(test_path("fixtures", paste0("resnet18-", width, ".txt")))
    )
  }
})

test_that("the two languages also agree on reused and uncalled layers", {
  nn <- use_python()$nn
  block <- nn$TransformerEncoderLayer(4L, 1L, 8L)
  model <- nn$Sequential(block, block)
  withr::local_envvar(COLUMNS = "60")
  x <- to_tensor(array(1, c(3, 1, 4)))
  for (depth in list(1L, 2L, NULL)) {
    info <- layer_info(model, x, depth = depth)
    table <- reticulate::import("torchhooks", convert = FALSE)$layer_info(model, x, depth = depth)
    layout <- reticulate::import("torchhooks.analyses.summary.table")
    expected <- layout$format_table(table, table$totals, 60L)
    expect_identical(
      paste(utils::capture.output(print(info, width = 60)), collapse = "\n"), expected
    )
    expect_identical(sum(info$params), count_params(model))
  }
})

test_that("several inputs, by example or by size", {
  layer <- use_python()$nn$Bilinear(2L, 3L, 4L)
  expect_identical(count_macs(layer, matrix(0, 1, 2), input2 = matrix(0, 1, 3)), 36)
  expect_identical(count_macs(layer, input_size = list(list(2), list(3))), 36)
  expect_error(layer_info(layer, 1, input_size = 2), "not both")
})

test_that("it stays an ordinary tibble", {
  skip_if_not_installed("dplyr")
  info <- resnet_table()
  convolutions <- dplyr::filter(info, type == "Conv2d")
  expect_identical(nrow(convolutions), 20L)
  expect_output(print(convolutions), "A tibble: 20")
  expect_output(print(info[c("layer", "output_shape")]), "1x64x112x112")
  expect_output(print(dplyr::mutate(info, macs = macs / 2)), "A tibble")
  file <- withr::local_tempfile()
  utils::write.csv(info, file, row.names = FALSE)
  expect_identical(utils::read.csv(file)$output_shape[[1]], "1x1000")
})

test_that("every tensor of a nested output is printed", {
  info <- layer_info(toys()$Nested(), array(1, c(1, 2, 4, 4)))
  expect_output(print(info), "1x2x4x4, 1x2")
  expect_identical(format(info$other_shapes), "1x2")
})

test_that("a model whose forward is an R closure is tabulated, and left as it was", {
  nn <- use_python()$nn
  model <- nn$Module()
  model$f <- nn$Linear(3L, 3L)
  model$norm <- nn$BatchNorm1d(3L)
  model$forward <- function(x) model$norm(model$f(x))
  x <- matrix(1:12, 4)
  expect_identical(layer_info(model, x)$call, c(1L, 1L, 1L))
  expect_identical(count_macs(model, x), 36)
  expect_identical(dim(to_array(dummy_eval(model))), c(1L, 3L))
  expect_identical(model_sizes(model), list(f = c(1L, 3L), norm = c(1L, 3L)))
  expect_identical(axes(extract_activations(model, rbind(x, x), "norm"))$norm, c("row", "feature"))
  expect_identical(to_array(model$norm$running_mean), array(c(0, 0, 0)))
  expect_true(model$norm$training)
})
