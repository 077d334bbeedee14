test_that("tables and matrices of any numeric kind give the same result", {
  model <- linear(rbind(c(1, 10)))
  for (x in list(
    cbind(1:2, 0:1),
    cbind(c(1, 2), c(0, 1)),
    data.frame(a = 1:2, b = c(FALSE, TRUE)),
    tibble::tibble(a = I(c(1, 2)), b = 0:1),
    as.table(cbind(1:2, 0:1)),
    list(input = cbind(1:2, 0:1)),
    to_tensor(cbind(c(1, 2), c(0, 1)), "float64")
  )) {
    expect_identical(unname(run_model(model, x)), cbind(c(1, 12)))
  }
})

test_that("whole doubles and factors are ids for an embedding", {
  embed <- use_python()$nn$Embedding(3L, 2L)
  weight <- to_array(embed$weight)
  expect_identical(run_model(embed, c(2, 0)), weight[c(3, 1), ])
  expect_identical(run_model(embed, factor(c("b", "a"))), weight[2:1, ])
  expect_identical(run_model(embed, 1), weight[2, , drop = FALSE])
  expect_error(run_model(embed, 0.5), "whole-number ids below 3", class = "torchhooks_shape_error")
})

test_that("lists are positional or keyword arguments, and outputs nest", {
  model <- toys()$Nested()
  x <- array(1, c(1, 2, 4, 4))
  expected <- list(map = x * 3, pooled = matrix(1, 1, 2), extra = NULL)
  expect_identical(run_model(model, list(x, 3)), expected)
  expect_identical(run_model(model, list(scale = 3, x = x)), expected)
  expect_error(run_model(model, list(x, scale = 3)), "named throughout")
})

test_that("tokenizer output, sentences and latin1 text agree", {
  model <- minilm()
  text <- c("caf\u00e9 cr\u00e8me", "a longer one than that")
  tokenizer <- reticulate::import("transformers")$AutoTokenizer$from_pretrained(model$name_or_path)
  expected <- run_model(model, tokenizer(text, padding = TRUE, return_tensors = "pt"))
  expect_equal(run_model(model, iconv(text, "UTF-8", "latin1")), expected)
  expect_equal(run_model(model, tokenizer(text, padding = TRUE)), expected)
  expect_equal(run_model(model, factor(text)), expected)
})

test_that("missing values and other columns are located", {
  model <- linear(rbind(c(1, 1)))
  expect_error(
    run_model(model, data.frame(a = 1:2, b = c(1, NA))), "`x[2, 2]` is NA, in column 'b'",
    fixed = TRUE, class = "torchhooks_input_error"
  )
  expect_error(run_model(model, list(a = NA_integer_)), "`x$a[1]` is NA", fixed = TRUE)
  expect_error(run_model(model, c("a", NA)), "`x[2]` is NA", fixed = TRUE)
  expect_error(run_model(model, iris), "Species (factor)", fixed = TRUE)
  expect_error(run_model(model, iris[0, 1:2]), "no rows")
  expect_error(run_model(model, "photo.jpg"), "does not say how to prepare")
  expect_error(run_model(model, NULL), class = "torchhooks_argument_error")
  expect_error(run_model("model", 1), "torch module")
  expect_error(run_model(model, 1, batch_size = 2.5), "whole number")
})
