cities <- c(rome = "The city of Rome is in", paris = "We know that Paris is in")
others <- c("The city of Paris is in", "We know that Rome is in")
countries <- versus(c(" Italy", " France"), c(" France", " Italy"))

test_that("sweeps line up by role, count rows and heads from 1, and label heads from 0", {
  sweep <- function(..., at = list(city = c(paris = 4, rome = 4), last = list(5:6, 6))) {
    layer <- "transformer.h.5.attn:heads"
    patch_sweep(gpt2(), cities, countries, layer, others, "head", at = at, ...)
  }
  rows <- sweep(per_row = TRUE, to = "output")
  numbers <- c("score", "recovered", "change")
  expect_named(rows, c("row", "name", "layer", "head", "at", numbers, "label"))
  expect_identical(c(rows[48, c("row", "name", "head", "label")]), list(
    row = 2L, name = "paris", head = 12L, label = "L5H11"
  ))
  means <- sweep(to = "output")
  expect_equal(means$se, apply(matrix(rows$score, ncol = 2), 1, sd) / sqrt(2), tolerance = 1e-5)
  expect_equal(means$change[means$at == "city"], rep(0, 12), tolerance = 1e-4)
  expect_output(print(means), "directly to output")
  expect_match(autoplot(means)$labels$title, "Patching each head from source, on the\\sdirect path")
  expect_no_warning(ggplot2::ggplotGrob(autoplot(means, "bars")))
  expect_error(sweep(at = list(4)), "a name of its own")
  expect_error(sweep(at = list(city = c(4, 9))), "Row 2 has no position 9")
})

test_that("edges and circuits are plain tables that plot", {
  edges <- edge_attribution(gpt2(), cities, others, countries)
  expect_named(edges, c("from", "to", "effect", "se"))
  kept <- circuit_score(gpt2(), cities, others, countries, edges, c(0, 60))
  expect_equal(kept$score[[1]], mean(score_rows(gpt2(), others, countries)), tolerance = 1e-3)
  own <- data.frame(from = factor(edges$from[1:60]), to = edges$to[1:60])
  expect_equal(circuit_score(gpt2(), cities, others, countries, own)$kept, kept$kept[[2]])
  for (result in list(edges, kept)) {
    expect_no_warning(ggplot2::ggplotGrob(autoplot(result)))
  }
  expect_error(circuit_score(gpt2(), cities, others, countries, own, 5), "needs an `effect`")
})

test_that("named partners are matched, and plots stand sorting and refuse joined results", {
  named <- rev(stats::setNames(others, names(cities)))
  own <- data.frame(from = "input", to = "output")
  score <- function(source) circuit_score(gpt2(), cities, source, countries, own)
  expect_equal(score(named), score(others))
  expect_warning(
    sweep <- patch_sweep(gpt2(), cities, countries, "transformer.h.*", named), "another order"
  )
  expect_equal(levels(autoplot(sweep[6:1, ])$data$layer), sweep$layer)
  expect_error(autoplot(rbind(sweep, sweep)), "Some lines repeat")
  expect_error(edge_attribution(gpt2(), cities, countries, others), "`target` comes after")
})

test_that("ablations take directions, references and the heads' vectors", {
  layer <- "transformer.h.0.attn:heads"
  heads <- function(...) {
    local_hooks(hook_ablate(gpt2(), layer, ...))
    extract_activations(gpt2(), "Hi", layer)[[1]][1, , 1, ]
  }
  means <- unname(apply(extract_activations(gpt2(), cities, layer)[[1]], c(2, 4), mean))
  expect_equal(heads(2:3, value = means[2:3, ])[2:3, ], means[2:3, ], tolerance = 1e-5)
  expect_equal(heads(value = "mean", reference = cities), means, tolerance = 1e-5)
  expect_equal(heads(direction = t(means[1:2, ])) %*% means[1, ], matrix(0, 12), tolerance = 1e-5)
})
