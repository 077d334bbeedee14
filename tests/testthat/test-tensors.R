test_that("R's arithmetic on a tensor equals that on its array", {
  use_python()
  a <- matrix(c(0.5, -2, 3, 4, -1, 0.25), 2)
  x <- to_tensor(a, "float64")
  sums <- list(
    function(v) mean(abs(v - 1)^2), function(v) sum(-v / 3), function(v) max(v) - min(v),
    function(v) a * v + a, function(v) exp(v) / sqrt(2 + log(abs(v))), function(v) v > 0 & a < 4,
    function(v) v %*% t(a), function(v) t(a) %*% v, function(v) round(v * 3) %% 2,
    function(v) !v > 0, function(v) (v > 0) + (v > 1) - (v < 0), function(v) -(v > 0)
  )
  for (fn in sums) expect_equal(to_array(fn(x)), fn(a))
  expect_equal(c(to_array(range(x))), range(a))
  expect_identical(dim(x), 2:3)
  expect_equal(to_array(x * matrix(1:3, nrow = 1)), sweep(a, 2, 1:3, "*"))
  expect_identical(format((to_tensor(a) + a)$dtype), "torch.float32")
})

test_that("nothing is recycled, and what cannot work says what to write", {
  use_python()
  x <- to_tensor(matrix(1, 3, 3))
  expect_error(x + 1:3, "not recycled", class = "torchhooks_shape_error")
  expect_error(matrix(1, 3, 2) * x, "3x2 does not match a tensor of shape 3x3")
  expect_error(x + NA, "is NA")
  expect_error(cumsum(x), "Use one of its methods")
  expect_error(mean(x, trim = 0.1), "no other arguments")
  expect_warning(to_tensor(matrix(1:3)) - to_tensor(1:3), class = "torchhooks_broadcast_warning")
  expect_error(extract_activations(linear(1), matrix(1), "(model)", rowMeans), "to_array\\(\\)")
})

test_that("a loss written in plain R trains, and has the gradients of torch's", {
  model <- linear(2)
  x <- matrix(1:4)
  y <- matrix(3 * (1:4))
  loss <- function(output, target) mean((output - target)^2)
  expect_equal(per_sample_grads(model, x, y, loss), per_sample_grads(model, x, y, "mse"))
  optimizer <- use_python()$optim$SGD(model$parameters(), 0.05)
  run_batches(Runner(model, loss, optimizer), x, y, epochs = 20)
  expect_equal(c(to_array(model$weight)), 3, tolerance = 1e-4)
})

test_that("a function with the wrong arguments is told the right ones", {
  model <- linear(2)
  run <- function(hook) with_hooks(hook, run_model(model, matrix(1)))
  wanted <- "Write `function\\(module, input, output\\)`"
  expect_error(run(Hook(model, function(output) output)), wanted)
  expect_error(run(Hook(model, function(m, i, o, extra) extra)), wanted)
  expect_error(run(hook_edit(model, "(model)", function(m, i, o) o)), "`function\\(value\\)`")
  expect_identical(run(Hook(model, function(m, i, o, unused) o)), matrix(2))
})

test_that("deep nesting is refused by name", {
  deep <- Reduce(function(inner, i) list(inner), 1:3000, matrix(1))
  expect_error(run_model(linear(1), deep), "nested more than 32", class = "torchhooks_input_error")
  expect_error(to_array(deep), "nested more than 32")
  expect_error(hook_patch(linear(1), "(model)", deep), class = "torchhooks_error")
})

test_that("skipped files are rows of NA, listed in the result and in the store", {
  paths <- c(photos()["cat"], gone = "gone.png")
  store <- withr::local_tempdir()
  extract <- function(...) extract_activations(resnet(), paths, "fc", on_error = "skip", ...)
  expect_warning(found <- extract(), "1 of 2 rows.*gone.png", class = "torchhooks_skipped_warning")
  expect_identical(rowMeans(is.na(found$fc) & !is.nan(found$fc)), c(cat = 0, gone = 1))
  expect_identical(attr(found, "skipped")[1:2], tibble::tibble(row = 2L, name = "gone"))
  expect_output(print(found), "Unreadable rows: 1")
  expect_warning(extract(path = store), class = "torchhooks_skipped_warning")
  expect_equal(read_activations(store), found)
})
