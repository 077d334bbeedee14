test_that("a linear model's attributions are its coefficients times the distance from the means", {
  fit <- stats::lm(mpg ~ 0 + wt + hp + qsec, mtcars)
  x <- mtcars[c("wt", "hp", "qsec")]
  expected <- sweep(sweep(as.matrix(x), 2, colMeans(x)), 2, stats::coef(fit), "*")
  for (method in c("integrated_gradients", "occlusion")) {
    found <- attribution(linear(t(stats::coef(fit))), x, method = method)
    expect_equal(found[, ], expected, tolerance = 1e-4)
  }
  expect_output(print(found), "Baseline: the column means")
  expect_s3_class(ggplot2::ggplot_build(autoplot(found)), "ggplot_built")
  expect_identical(autoplot(found, row = 1)$labels$subtitle, "Mazda RX4")
})

test_that("a baseline's columns are matched by name, in any table", {
  model <- linear(cbind(2, -1))
  x <- tibble::tibble(a = 3L, b = 5L)
  for (baseline in list(c(b = 1, a = 2), data.frame(b = 1, a = 2))) {
    found <- attribution(model, x, baseline = baseline)
    expect_equal(found[1, ], c(a = 2, b = -4), tolerance = 1e-6)
  }
  expect_error(attribution(model, x, baseline = c(b = 1, c = 2)), "no column 'a'")
  expect_error(attribution(model, x), "baseline")
})

test_that("texts give a number for each token, and the result outlives Python", {
  use_python()
  model <- load_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
  texts <- c(short = "Dreadful.", long = "The caf\u00e9 was a delight.")
  found <- attribution(model, texts, "POSITIVE")
  tokens <- token_table(found)
  expect_equal(rowSums(!is.na(found)), c(table(tokens$name))[names(texts)])
  one <- attribution(model, texts[1], method = "gradient_x_input")
  expect_identical(colnames(one)[[2]], "dreadful")
  change <- attr(found, "score") - attr(found, "baseline_score")
  expect_equal(unname(rowSums(found, na.rm = TRUE)), change, tolerance = 0.01)
  shown <- in_new_r(function(found) {
    library(torchhooks)
    grDevices::pdf(NULL)
    print(autoplot(found))
    utils::capture.output(found)
  }, found, env = no_python)
  expect_match(shown, "short: POSITIVE.*dreadful -", all = FALSE)
})

test_that("a Learner's categorical column is explained under its own name", {
  iris <- iris_learner()
  found <- attribution(iris$learn, iris$data[seq(1, 150, 15), ], "setosa", "occlusion")
  expect_setequal(colnames(found), c("Wide", names(iris$data)[1:4]))
  expect_match(levels(autoplot(found, row = 1)$data$column), "Wide = yes", all = FALSE)
})

test_that("a picture's overlay says what it clips, around zero", {
  found <- attribution(resnet(), photos()[1], method = "gradient")
  expect_identical(dim(found), c(1L, 3L, 224L, 224L))
  scale <- autoplot(found)$scales$get_scales("fill")
  expect_match(scale$name, "clipped")
  expect_identical(sum(scale$limits), 0)
})

test_that("a single logit's map is of the predicted class, unless there is a target", {
  nn <- use_python()$nn
  model <- nn$Sequential(nn$Conv1d(1L, 1L, 1L), nn$AdaptiveAvgPool1d(1L), nn$Flatten())
  model[0]$weight$data$fill_(1)
  model[0]$bias$data$zero_()
  x <- array(c(1, -3), c(1, 1, 2))
  predicted <- grad_cam(model, x, "0", method = "hirescam")
  expect_identical(list(c(predicted), attr(predicted, "negative")), list(c(0, 1), TRUE))
  expect_identical(c(grad_cam(model, x, "0", target = 1)), c(1, 0))
  expect_s3_class(ggplot2::ggplot_build(autoplot(predicted)), "ggplot_built")
})

test_that("names that are ignored are pointed out, and a result becomes a plain table", {
  model <- linear(rbind(1:2, 3:4))
  x <- mtcars[1:3, c("wt", "hp")]
  expect_warning(attribution(model, x, 1, baseline = x[3:1, ]), "another order")
  expect_warning(attribution(model, x, stats::setNames(c(1, 2, 2), rownames(x)[3:1])), "order")
  expect_error(attribution(model, x, baseline = c(wt = 3)), "no column 'hp'")
  found <- attribution(model, x, 1)
  expect_identical(tibble::as_tibble(found)$hp, unname(found[, "hp"]))
  expect_equal(autoplot(found, row = "Datsun 710")$data, autoplot(found, row = 3)$data)
})

test_that("a Learner points out a level that it does not know, and the means of a few rows", {
  own <- iris_learner()
  expect_warning(run_model(own$learn, transform(own$data[1, ], Wide = "Yes")), "knows no 'Yes'")
  expect_warning(attribution(own$learn, own$data[1:3, ], method = "occlusion"), "3 rows alone")
  plot <- autoplot(attribution(own$learn, own$data, 1, method = "occlusion"))
  expect_setequal(ggplot2::layer_data(plot, length(plot$layers))$label, c("yes", "no"))
})
