trials <- function() {
  withr::with_seed(1, array(rnorm(7 * 3 * 4), c(7, 3, 4), list(NULL, c("a", "b", "c"), NULL)))
}

test_that("as_rows() has an element for each row", {
  rows <- as_rows(trials())
  expect_named(rows, c("a", "b", "c"))
  expect_equal(rows[c("c", "a")], as_rows(trials()[, c(3, 1), ]))
  expect_output(print(rows), "<3 rows>  dim: 2")
  expect_length(as_rows(trials(), 3), 4)
  expect_error(as_rows(trials(), 4), "at most 3")
  expect_error(as_rows(1:3), "an array")
  expect_error(as_rows(replace(trials(), 9, NA)), "`x[2, 2, 1]` is NA", fixed = TRUE)
})

test_that("a model gets time first, and results have named rows", {
  lstm <- use_python()$nn$LSTM(4L, 2L)
  x <- trials()
  expected <- to_array(lstm(to_tensor(x))[[1]])
  found <- extract_activations(lstm, as_rows(x), batch_size = 2)[[1]]
  expect_equal(unname(found), aperm(expected, c(2, 1, 3)), tolerance = 1e-6)
  expect_equal(rownames(found), c("a", "b", "c"))
  output <- run_model(lstm, as_rows(x), batch_size = 2)[[1]]
  expect_equal(unname(output), expected, tolerance = 1e-6)
  expect_equal(colnames(output), c("a", "b", "c"))
  expect_equal(model_input(lstm, as_rows(x))$input, x, tolerance = 1e-6)
  expect_error(extract_activations(lstm, x, batch_size = 2), "as_rows(x, dim = 2)", fixed = TRUE)
  shorter <- as_rows(x[1:5, , ])
  expect_error(run_model(lstm, c(as_rows(x), shorter)), "unequal length")
})

test_that("targets and reports follow the rows", {
  model <- use_python()$nn$Linear(4L, 1L)
  x <- trials()
  y <- x[, , 1, drop = FALSE]
  losses <- run_batches(Runner(model, "mse"), as_rows(x), as_rows(y), batch_size = 1)$loss
  expect_equal(losses, unname(apply((run_model(model, x) - y)^2, 2, mean)), tolerance = 1e-6)
  expect_equal(model_overview(model, as_rows(x))$costs$output_shape[[1]], c(7, 1, 1))
})
