test_that("every row is kept, and counted under a reduction", {
  layer <- linear(2)
  add <- function(total, batch) sum(total, to_array(batch))
  recorders <- lapply(list(NULL, "mean", add), function(how) Recorder(layer, reduction = how))
  with_hooks(recorders, for (batch in list(1:3, 4:5)) run_model(layer, cbind(batch)))
  found <- lapply(recorders, function(recorder) activations(recorder)[[1]])
  expect_identical(found, list(cbind(c(2, 4, 6, 8, 10)), array(6), 30))
  expect_identical(n_samples(recorders[[2]]), c(`(model)` = 5))
  expect_output(print(recorders[[1]]), "Recorder of outputs.*removed.*5 rows")
})

test_that("padding is NA, and a computed NaN stays NaN", {
  layer <- use_python()$nn$Identity()
  recorder <- Recorder(layer)
  with_hooks(recorder, for (row in list(NaN, c(1, 2))) layer(to_tensor(rbind(row))))
  values <- activations(recorder)[[1]]
  expect_identical(c(is.na(values), is.nan(values)), c(TRUE, FALSE, TRUE, FALSE, TRUE, logical(3)))
})

test_that("R functions pool and filter, and positions start at 1", {
  model <- in_place_model()
  recorder <- Recorder(
    model,
    pool = list(`0` = function(batch) rowSums(to_array(batch))),
    condition = function(module, input, output) input[[1]]$sum() > 0
  )
  recorder$drop("1")
  with_hooks(recorder, for (x in list(1, -1, 2:3)) run_model(model, cbind(x)))
  expect_identical(activations(recorder)[["0"]], array(-c(1, 2, 3)))

  nested <- toys()$Nested()
  second <- Recorder(nested, element = 2, batch_dim = 2)
  with_hooks(second, run_model(nested, array(1, c(1, 2, 4, 4))))
  expect_identical(dim(activations(second)[[1]]), c(2L, 1L))
  expect_error(Recorder(model, pool = "mean"), "spatial_mean")
})
