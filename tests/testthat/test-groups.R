test_that("groups are matched by name and come back in the order of their levels", {
  x <- as.matrix(iris[c(1, 51), 1:4])
  by <- factor(
    c(Petal.Width = "petal", Sepal.Length = "sepal", Petal.Length = "petal", Sepal.Width = NA)
  )
  found <- attribution(summing(), x, 1, "shapley", by = by, background = iris[4:1])
  shares <- sweep(x, 2, colMeans(iris[1:4])) %*% cbind(petal = c(0, 0, 3, 4), sepal = c(1, 0, 0, 0))
  expect_equal(found[, ], shares, tolerance = 1e-5)
  expect_output(print(found), "background's 150 rows")
  expect_no_warning(ggplot2::ggplotGrob(autoplot(found, row = 1)))
  expect_error(attribution(summing(), x, 1, by = by[-1]), "one group for 'Petal.Width'")
  expect_output(print(attribution(summing(), x, versus(2, 1))), "2 versus position 1")
})

test_that("signals keep their dimnames, in groups and in plots", {
  nn <- use_python()$nn
  model <- nn$Sequential(nn$Conv1d(3L, 2L, 5L), nn$Flatten())
  names <- list(trial = c("a", "b"), electrode = c("Fz", "Cz", "Pz"), ms = 0:4 * 100)
  x <- array(rep(c(0, 0, 1, 1, 0, 0), 5), c(2, 3, 5), names)
  for (by in c("channel", "electrode")) {
    found <- attribution(model, x, 1, "occlusion", by = by)
    expect_equal(found[1, ] != 0, c(Fz = FALSE, Cz = TRUE, Pz = FALSE))
  }
  turned <- x[, 3:1, , drop = FALSE] * 1:2
  unmoved <- attribution(model, x, 1, by = "channel", background = x[, c(2, 1, 3), ])
  expect_equal(max(abs(unmoved)), 0)
  map <- attribution(model, turned, 1, "occlusion", by = "channel")
  expect_warning(attribution(model, x, 1, baseline = turned), "paired by order")
  expect_error(check_attribution(model, `colnames<-`(x, 1:3), list(map = map)), "their names")
  plot <- autoplot(attribution(model, x, 1))
  expect_equal(levels(plot$data$channel), names$electrode)
  expect_no_warning(ggplot2::ggplotGrob(plot))
})

test_that("a text is drawn by word, with a frame where its score is read", {
  found <- attribution(gpt2(), "Unwatchable, it is", " not", "occlusion", by = "word")
  expect_equal(colnames(found), c("Unwatchable,", "it", "is"))
  expect_equal(autoplot(found)$data$is_read, c(FALSE, FALSE, TRUE))
})

test_that("a check repeats its first map's target and baseline, and sums up", {
  x <- rbind(a = c(4, 3, 2, 0.5), b = c(1, 1, 1, 1.5))
  map <- attribution(summing(), x, versus(1, 2), baseline = 0)
  stored <- unserialize(serialize(map, NULL))
  curves <- check_attribution(summing(), x[2:1, ], list(ours = stored), steps = 4)
  expect_equal(curves$score[1:5], c(1.5, -3, -4, -3, 0), tolerance = 1e-5)
  expect_equal(curves$name[[1]], "b")
  by_row <- attribution(summing(), x, 1:2, baseline = x / 2)
  expect_error(check_attribution(summing(), x[2:1, ], list(ours = by_row)), "Give `baseline`")
  moved <- check_attribution(summing(), x["b", , drop = FALSE], list(ours = by_row), baseline = 0)
  expect_equal(moved$score[[1]], attr(by_row, "score")[[2]])
  areas <- c(-9.25, -46.25) / 4
  expected <- c(area = mean(areas), se = sd(areas) / sqrt(2))
  expect_equal(unlist(summary(curves)[1, 2:3]), expected, tolerance = 1e-5)
  expect_no_warning(ggplot2::ggplotGrob(autoplot(curves)))
})

test_that("units count from 1, and regions are outlined", {
  model <- use_python()$nn$Conv2d(1L, 2L, 1L)
  x <- array(stats::rnorm(24), c(1, 1, 4, 6))
  output <- run_model(model, x)
  score <- score_rows(model, x, target_unit("(model)", 2))
  expect_equal(score, mean(output[1, 2, , ]), tolerance = 1e-5)
  mask <- outer(1:4, 1:6, \(down, across) down <= 2 & across > 3)
  found <- attribution(model, x, target_region(mask, 2), "gradient")
  expect_equal(attr(found, "score"), mean(output[1, 2, , ][mask]), tolerance = 1e-5)
  border <- ggplot2::layer_data(autoplot(found), 3)
  expect_equal(c(range(border$x, border$xend), range(border$y, border$yend)), c(3, 6, -2, 0))
})
