test_that("targets are plain data that print and nest", {
  target <- versus(target_log_prob(" New York"), versus(target_kl(), identity))
  expect_output(print(target), "log p\\(' New York'\\) versus \\(KL .* versus a function\\)")
  expect_error(target_log_prob(NA), "classes, tokens or texts")
  expect_error(target_log_prob(target_kl()), "classes, tokens or texts")
  expect_error(versus(0, 1), "a target")
})

test_that("scores count classes from 1, and are matched to named rows by name", {
  use_python()
  model <- reticulate::import("torch.nn")$Linear(2L, 3L)
  x <- matrix(c(1, -2, 3, 0.5, 4, -1), 3, dimnames = list(c("a", "b", "c"), NULL))
  logits <- run_model(model, x)
  log_probs <- logits - log(rowSums(exp(logits)))
  same <- function(found, expected) expect_equal(found, expected, tolerance = 1e-5)
  same(score_rows(model, x, versus(3, 1)), logits[, 3] - logits[, 1])
  by_name <- c(c = 1, a = 3, b = 2)
  expected <- stats::setNames(log_probs[cbind(1:3, 3:1)], rownames(x))
  same(score_rows(model, x, target_log_prob(by_name)), expected)
  difference <- score_rows(model, x, versus(by_name, target_log_prob(3:1)))
  same(difference, logits[, 1] - log_probs[, 1])
  same(score_rows(model, x, versus(function(output) output$sum(1L), 1)), rowSums(logits[, -1]))
  expect_error(score_rows(model, x, c(a = 1, b = 2, d = 3)), "some names of the rows")

  highest <- score_rows(model, x)
  same(highest, apply(logits, 1, max))
  expect_equal(attr(highest, "target"), max.col(logits))
  expect_output(print(highest), "Highest logits, of 'class")
  expect_named(attributes(highest * 2), "names")
  edited <- with_hooks(hook_ablate(model, "(model)"), score_rows(model, x, target_kl()))
  same(edited, rowSums(exp(log_probs) * (log_probs + log(3))))
})

test_that("an answer of several tokens is the sum of their surprisals, in every analysis", {
  use_python()
  model <- gpt2()
  target <- target_log_prob(" New York City")
  tokens <- surprisal(model, "I live in New York City", "token", base = exp(1), start_token = FALSE)
  score <- score_rows(model, "I live in", target)
  expect_equal(score, -sum(tokens$surprisal[4:6]), tolerance = 1e-4)
  sweep <- patch_sweep(model, "I live in", target, "transformer.h.0", by = "token", ablate = "zero")
  expect_equal(c(attr(sweep, "score"), nrow(sweep)), c(score, 3), tolerance = 1e-4)
  found <- attribution(model, "I live in", target, "occlusion")
  expect_identical(c(attr(found, "label"), colnames(found)[[3]]), c("log p( New York City)", " in"))
})

test_that("each of several positions has its own class, which can be given back", {
  use_python()
  found <- score_rows(gpt2(), "The United States of", positions = 2:4)
  expect_match(attr(found, "label"), "^ States and .* and  America$")
  for (target in attributes(found)[c("target", "label")]) {
    expect_equal(score_rows(gpt2(), "The United States of", target, 2:4), found)
  }
})
