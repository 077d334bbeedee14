test_that("facts are a table, and can be stated and withdrawn", {
  model <- gpt2()
  withr::defer(model_facts(model) <- NULL)
  found <- model_facts(model)
  expect_named(found, c("fact", "value", "evidence"))
  expect_identical(found$value, c(TRUE, FALSE, FALSE, FALSE, FALSE))
  model_facts(model) <- list(causal = FALSE, padding_leaks = TRUE)
  expect_identical(model_facts(model, "A cat")$evidence[1:2], rep("You stated it.", 2))
  expect_error(surprisal(model, "A cat"), "needs a mask token")
  model_facts(model) <- list(causal = NULL)
  expect_identical(model_facts(model)$value[1:2], c(TRUE, TRUE))
  expect_output(print(surprisal(model, "A cat")), "Scoring: +causal")
  expect_identical(model_facts(linear(matrix(1)), matrix(1:2))$value[1:3], c(NA, NA, FALSE))
})

test_that("what is no statement of a fact is refused", {
  model <- linear(matrix(1))
  expect_error(model_facts(model) <- list(TRUE), "named by fact")
  expect_error(model_facts(model) <- list(causal = NA), "`causal` must be TRUE")
  expect_error(model_facts(model) <- list(casual = TRUE), class = "torchhooks_argument_error")
})

test_that("the columns of a sweep's source are matched by name", {
  model <- linear(matrix(c(1, 10, 100), 1))
  zeros <- data.frame(a = 0, b = 0, c = 0)
  sweep <- function(source) patch_sweep(model, zeros, 1, "(model)", source)
  expect_identical(attr(sweep(data.frame(c = 3, a = 1, b = 2)), "source_score"), 321)
  expect_error(sweep(data.frame(c = 3, a = 1, d = 2)), "`source` has no column 'b'")
})

test_that("the lens lists every token, and generation takes R's numbers as ids", {
  found <- suppressWarnings(logit_lens(gpt2(), "Hello", k = 50257))
  expect_identical(nrow(found), 6L * 50257L)
  expect_true("\u2400" %in% found$token)
  text <- generate_text(gpt2(), "The cat", 1)
  id <- token_table(extract_activations(gpt2(), text, "transformer.wte"))$id
  expect_false(generate_text(gpt2(), "The cat", 1, suppress_tokens = as.double(id)) == text)
  expect_false(generate_text(gpt2(), "The cat", 1, bad_words_ids = list(list(id + 0))) == text)
})

test_that("an R function that mixes tokens does not meet the padding", {
  texts <- c("A cat", "The dog sat on the mat")
  centre <- function(value) value - value$mean(1L, keepdim = TRUE)
  edit <- hook_edit(gpt2(), "transformer.h.0", centre)
  withr::defer(remove_hooks(edit))
  expect_equal(
    surprisal(gpt2(), texts)$surprisal, surprisal(gpt2(), texts, batch_size = 1)$surprisal,
    tolerance = 1e-4
  )
})
