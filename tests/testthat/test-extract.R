test_that("photos give named features whatever the batch size", {
  found <- extract_activations(resnet(), photos(), c("layer2", "fc"), "spatial_mean")
  alone <- extract_activations(resnet(), photos(), c("layer2", "fc"), "spatial_mean", 1)
  expect_equal(found, alone, tolerance = 1e-5)
  expect_identical(dimnames(found$layer2), list(names(photos()), NULL))
  expect_equal(found$fc, run_model(resnet(), photos()), tolerance = 1e-5)
})

test_that("sentences of unequal length are padded with NA", {
  found <- extract_activations(minilm(), c("one", "one and two", ""), "encoder")
  expect_identical(rowSums(!is.na(found$encoder[, , 1])), c(3, 5, 2))
  expect_false(any(is.nan(found$encoder)))
  expect_warning(
    extract_activations(minilm(), as_texts(strrep("a ", 600)), "embeddings"),
    class = "torchhooks_truncated_warning"
  )
})

test_that("the long table has each value in its place", {
  found <- saved("activations")
  long <- as.data.frame(found)
  expect_named(long, c("layer", "row", "name", "unit", "dim2", "dim3", "dim4", "value"))
  maps <- long[long$layer == "0", ]
  expect_identical(found[["0"]][as.matrix(maps[c("row", "dim2", "dim3", "dim4")])], maps$value)
  expect_identical(unique(long$name), c("a", "b"))
  expect_identical(nrow(long), sum(lengths(found)))
})

test_that("a store is read by rows from 1, and by arrow without Python", {
  model <- in_place_model()
  x <- data.frame(x = 1:70, row.names = paste0("r", 1:70))
  path <- withr::local_tempdir()
  extract_activations(model, x, path = path, shard = c(1, 2))
  expect_error(read_activations(path), "rows 33-64 of 70", class = "torchhooks_store_error")
  extract_activations(model, x, path = path, shard = c(2, 2))
  expect_identical(read_activations(path), extract_activations(model, x))
  expect_identical(read_activations(path, "0", 70)[["0"]], rbind(r70 = c(70, -140)))
  expect_error(extract_activations(model, x, path = path, shard = c(3, 2)), "no shard 3 among 2")

  table <- as.data.frame(arrow::open_dataset(path))
  expect_identical(table[["0"]][[which(table$.row == 70)]], c(70, -140))
})

test_that("mirai workers each write a shard", {
  model <- in_place_model()
  path <- withr::local_tempdir()
  mirai::daemons(2)
  withr::defer(mirai::daemons(0))
  work <- function(i, path, libraries) {
    .libPaths(libraries)
    nn <- reticulate::import("torch.nn")
    torchhooks::extract_activations(nn$Tanh(), cbind(1:99 / 99), path = path, shard = c(i, 2))
  }
  mirai::mirai_map(1:2, work, .args = list(path, .libPaths()))[mirai::.stop]
  expect_equal(read_activations(path)[[1]], tanh(cbind(1:99 / 99)), tolerance = 1e-6)
})

test_that("written arrays come back identical, and format 1 opens", {
  use_python()
  path <- withr::local_tempdir()
  x <- list(`a.b` = cbind(c(pi, NA, NaN), 1e300), n = array(c(1, NA, 3)))
  write_activations(x, path)
  expect_true(identical(read_activations(path)$a.b, x$a.b))
  expect_true(identical(read_activations(path)$n, x$n))
  expect_error(write_activations(x[1], path), "another input")
  old <- read_activations(test_path("fixtures", "store-v1"))$layer.1
  expect_identical(old["\u00e9", , ], rbind(c(2, 4), c(6, NA)))
})
