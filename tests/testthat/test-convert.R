test_that("the same element is in the same place, for any shape", {
  torch <- use_python()
  withr::local_seed(1)
  for (shape in c(replicate(15, sample(0:5, sample(4, 1), TRUE), FALSE), list(c(70, 65, 61)))) {
    tensor <- torch$arange(prod(shape))$reshape(as.list(as.integer(shape)))
    expected <- aperm(array(seq_len(prod(shape)) - 1, rev(shape)))
    expect_identical(to_array(tensor), expected)
    expect_true(torch$equal(to_tensor(expected, "long"), tensor$long()))
  }
})

test_that("types are kept, and large integers do not wrap", {
  torch <- use_python()
  for (value in list(matrix(c(TRUE, FALSE, FALSE, TRUE, TRUE, FALSE), 2), array(1i), array(NaN))) {
    expect_identical(to_array(to_tensor(value)), value)
  }
  expect_identical(to_array(to_tensor(c(3e9, 2^31), torch$int64)), array(c(3e9, 2^31)))
  expect_identical(to_array(to_tensor(factor(c("b", "a")))), array(c(1, 0)))
  expect_identical(to_array(to_tensor(1.5, "bfloat16")$sum()), 1.5)
  expect_warning(to_array(to_tensor(2^60, "long")), class = "torchhooks_rounded_warning")
})

test_that("neither side can write into the other", {
  use_python()
  original <- matrix(c(-1, 2, -3, 4), 2)
  tensor <- to_tensor(original, "float64")
  before <- to_array(tensor)
  tensor$relu_()$view(4L)
  run_model(reticulate::import("torch")$nn$ReLU(inplace = TRUE)$double(), original)
  expect_identical(original, matrix(c(-1, 2, -3, 4), 2))
  expect_identical(before, original)
})

test_that("bad values get a clear error", {
  use_python()
  expect_error(to_tensor(c(TRUE, NA)), "`x[2]` is NA", fixed = TRUE)
  expect_error(to_tensor(2.5, "long"), "fraction", class = "torchhooks_input_error")
  expect_error(to_tensor("a"), "must be numeric", class = "torchhooks_argument_error")
  expect_error(to_tensor(1, "float99"), "torch type")
  expect_error(to_array(linear(1)), "Expected a tensor")
})
