garden <- "The horse raced past the barn fell."
garden_bits <- c(6.5576, 12.8779, 11.4158, 5.5978, 1.6800, 8.3627, 17.0265, 5.7821)

expect_drawn <- function(result, ...) {
  testthat::expect_gt(nrow(ggplot2::layer_data(autoplot(result, ...))), 0)
}

test_that("surprisal is a table in the input's order, counted from 1", {
  found <- surprisal(gpt2(), c(long = garden, none = "", short = "Zo\u00e9 ran"))
  expect_named(found, c("row", "name", "position", "word", "surprisal", "entropy"))
  expect_identical(found$row, rep(c(1L, 3L), c(7, 2)))
  expect_identical(found$position, c(1:7, 1:2))
  expect_identical(found$word[8:9], c("Zo\u00e9", "ran"))
  expect_equal(surprisal(gpt2(), garden, "token")$surprisal, garden_bits, tolerance = 1e-4)
  expect_identical(nrow(surprisal(gpt2(), "")), 0L)
  expect_drawn(found)
  expect_error(autoplot(found, row = 2), "among the result's rows")
})

test_that("a list gives the words, also as factors or one to a text", {
  words <- split(factor(c("The horse", "raced", "The")), c("a", "a", "b"))
  found <- surprisal(gpt2(), words)
  expect_identical(found$name, c("a", "a", "b"))
  expect_equal(found$surprisal, c(sum(garden_bits[1:2]), garden_bits[c(3, 1)]), tolerance = 1e-4)
  expect_identical(surprisal(gpt2(), "The", start_token = FALSE)$surprisal, NA_real_)
  expect_error(surprisal(gpt2(), list(c("The", NA))), "`x` must be")
  expect_error(surprisal(gpt2(), garden, base = NA), "`base` must be one number")
})

test_that("the lens takes a token by text or by id plus 1, and the parts add up", {
  lens <- logit_lens(gpt2(), "The big", " cat", positions = 1)
  expect_identical(logit_lens(gpt2(), "The big", 3798, positions = 1), lens)
  expect_identical(unique(lens$position), 1L)
  logits <- run_model(gpt2(), "The")$logits[1, 1, ]
  odds <- exp(logits - max(logits))
  expect_equal(lens$probability[[6]], odds[[3798]] / sum(odds), tolerance = 1e-3)

  parts <- logit_attribution(gpt2(), "The", versus(3798, " dog"))
  expect_equal(sum(parts$contribution), logits[[3798]] - logits[[3291]], tolerance = 1e-3)
  expect_identical(range(parts$head, na.rm = TRUE), c(1L, 12L))
  expect_drawn(lens)
  named <- logit_lens(gpt2(), c(one = "The big", two = "A small"))
  expect_identical(autoplot(named, row = "two")$data, autoplot(named, row = 2)$data)
  expect_error(autoplot(named, row = 1:2), "one row")
  expect_drawn(parts)
})

test_that("a sweep's cells count from 1", {
  found <- patch_sweep(
    gpt2(), "The cat ran", " away", "transformer.wte", "The dog ran",
    by = "token"
  )
  errors <- c("se", "change", "change_se", "recovered_se")
  expect_named(found, c("layer", "token", "score", "recovered", errors))
  expect_identical(found$token, 1:3)
  expect_equal(found$recovered, c(0, 1, 0), tolerance = 1e-2)
  expect_drawn(found)
  for (by in list(NULL, "head", c("head", "token"))) {
    expect_drawn(patch_sweep(
      gpt2(), "The cat", " ran", "transformer.h.5:heads",
      by = by, ablate = "zero", method = "gradient"
    ))
  }
  expect_error(patch_sweep(gpt2(), "A b", " c", "transformer.wte", "A"), "row 1 \\(2 and 1\\)")
})

test_that("versus() is plain data", {
  expect_output(print(versus(" a", 2)), "' a' versus '2'")
  expect_error(versus(NA, "b"), "`a` must be a target")
})

test_that("generated texts keep their names, and steering adds the vector", {
  found <- generate_text(gpt2(), c(a = "The cat", b = "I"), 3)
  expect_named(found, c("a", "b"))
  expect_identical(generate_text(gpt2(), "I", 3, temperature = 1, top_k = 1), found[["b"]])

  layer <- "transformer.h.1"
  values <- function() extract_activations(gpt2(), "The cat", layer)[[layer]][1, , ]
  added <- with_hooks(hook_steer(gpt2(), layer, 1:768, 2, positions = 2), values()) - values()
  expect_equal(unname(added), rbind(0, 2 * 1:768), tolerance = 1e-5)
  expect_error(hook_steer(gpt2(), layer, c(1, NA)), "vector")
})
