stimuli <- function(rows = 40, width = 3, seed = 1) {
  withr::local_seed(seed)
  matrix(rnorm(rows * width), rows, dimnames = list(paste0("é", 1:rows), letters[1:width]))
}

subjects_of <- function(x) lapply(2:5, function(seed) x + stimuli(nrow(x), ncol(x), seed))

test_that("kept probes give labelled predictions and weights, also after saveRDS()", {
  use_python()
  x <- stimuli()
  y <- cbind(u = x[, 1] + stimuli(seed = 2)[, 1] / 5, v = x[, 2], empty = NA)
  y[3, "u"] <- NA
  expect_warning(probes <- probe_layers(list(l = x), y[40:1, ], keep = TRUE), "empty.*: 3")
  saveRDS(probes, file <- withr::local_tempfile())
  probes <- readRDS(file)
  expect_identical(is.na(fitted(probes)), is.na(y))
  expect_equal(attr(probes, "columns")$score[2:3], c(1, NA), tolerance = 1e-6)
  expect_identical(dimnames(coef(probes, "l")), list(letters[1:3], colnames(y)))
  new <- stimuli(2, seed = 9)
  expected <- cbind(1, new) %*% rbind(coef(probes, of = "intercept"), coef(probes))
  expect_equal(predict(probes, tibble::as_tibble(new[, 3:1])), `rownames<-`(expected, NULL))
  expect_equal(predict(probes, list(l = new)), expected)
  expect_error(predict(probes, newdata = new), "must be empty")
  expect_error(fitted(probe_layers(x, x[, 1])), "keep = TRUE")
  expect_error(coef(rbind(probes, probes)), "not those of one result")
  other <- probe_layers(list(l = x), x[, 1], covariates = data.frame(a = x[, 2] > 0), keep = TRUE)
  expect_equal(residuals(other), x[, 1] - fitted(other))
  expect_error(coef(replace(probes, "score", other$score)), "not those of one result")
})

test_that("classes keep the user's levels, and their weights steer", {
  use_python()
  model <- reticulate::import("torch.nn")$Sequential(reticulate::import("torch.nn")$Identity())
  features <- function() extract_activations(model, iris[1:4])
  species <- factor(iris$Species, rev(levels(iris$Species)))
  probes <- probe_layers(features(), species, keep = TRUE)
  expect_equal(mean(fitted(probes) == species), probes$score)
  expect_identical(colnames(fitted(probes, type = "prob")), levels(species))
  expect_identical(sum(autoplot(probes, "confusion")$data$count), 150L)
  local_hooks(hook_steer(model, "0", coef(probes)[, "setosa", drop = FALSE], scale = 1))
  expect_gt(mean(predict(probes, features()) == "setosa"), 0.5)
})

test_that("the baseline is lm()'s, with factors, a fixed test set and new rows", {
  use_python()
  known <- data.frame(gears = as.character(mtcars$gear), weight = mtcars$wt, manual = mtcars$am > 0)
  is_test <- 1:32 %% 4 == 0
  dead <- matrix(1, 32, 2)
  probes <- probe_layers(
    dead, mtcars$mpg,
    folds = ifelse(is_test, "test", NA), covariates = known, permutations = 9, keep = TRUE
  )
  expect_named(probes, c("layer", "metric", "score", "se", "control", "baseline", "gain", "p"))
  expected <- predict(lm(mtcars$mpg ~ ., known, subset = !is_test), known)
  expect_equal(fitted(probes), unname(replace(expected, !is_test, NA)))
  expect_equal(c(probes$gain, probes$p), 0:1)
  whole <- lm(mtcars$mpg ~ ., known)
  expect_equal(unname(coef(probes, of = "covariates")[, 1]), unname(coef(whole)[-1]))
  expect_equal(predict(probes, dead[1:2, ], NULL, known[1:2, 3:1]), unname(fitted(whole)[1:2]))
  expect_error(predict(probes, dead, covariates = transform(known, gears = "9")), "levels of the")
  expect_output(print(probes), "8 rows tested, 24 only trained on.*9 times, freely")
})

test_that("trials meet their stimuli, and have an ANOVA's ceiling", {
  use_python()
  x <- stimuli(20)
  shown <- rownames(x)[c(20:1, 1:20, 3:7)]
  trials <- x[shown, 1:2] + stimuli(45, 2, 2)
  probes <- probe_layers(x, trials, folds = rep(1:2, 10), metric = "r", keep = TRUE)
  means <- (rowsum(trials, shown) / c(table(shown)))[rownames(x), ]
  expect_equal(attr(probes, "columns")$score, unname(diag(cor(fitted(probes), means))))
  f <- apply(trials, 2, function(y) anova(lm(y ~ shown))$`F value`[[1]])
  expect_equal(noise_ceiling(trials), 1 - 1 / f)
  expect_equal(noise_ceiling(tibble::as_tibble(trials), factor(shown)), 1 - 1 / f)
})

test_that("subjects are R's own correlations, and layers are tested after saveRDS()", {
  use_python()
  x <- stimuli(15)
  people <- subjects_of(x)
  layers <- list(net = list(good = x, poor = x[, 1:2]), noise = stimuli(15, seed = 7))
  cells <- sapply(people, dist)
  cells[4, 2] <- NA
  y <- replace(people, 1:2, list(people[[1]][15:1, ], replace(dist(people[[2]]), 4, NA)))
  found <- compare_subjects(layers, y, "euclidean", bootstrap = 50)
  expect_named(found, c("layer", "similarity", "lower", "upper"))
  expected <- cor(c(dist(x)), cells, "pairwise", "spearman")
  expect_equal(attr(found, "subjects")["net/good", ], setNames(c(expected), 1:4))
  expect_named(attr(found, "ceiling"), c("lower", "upper"))
  tests <- layer_differences(unserialize(serialize(found, NULL)))
  expect_named(tests, c("first", "second", "difference", "lower", "upper", "p", "p_adjusted"))
  expect_equal(tests$p_adjusted, p.adjust(tests$p, "holm"))
  expect_equal(layer_differences(found[c(3, 1), ])$lower, -tests$upper[[2]])

  similarity <- compare_layers(layers, list(p = people[[1]], q = people[[2]]), bootstrap = 20)
  expect_identical(layer_differences(similarity)$y, rep(c("p", "q"), each = 3))
  expect_error(layer_differences(t(similarity)), "no resamples")
  probes <- probe_layers(layers, replace(x[, 3], 1:2, 0), groups = 1:15 %/% 2, keep = TRUE)
  expect_equal(layer_differences(probes[1:2, ])$difference, -diff(probes$score[1:2]))

  for (result in list(found, probes, similarity)) {
    paths <- ggplot2::ggplot_build(autoplot(result))$layout$layout
    expect_identical(as.character(unique(paths$model)), c("net", ""))
  }
  many <- lapply(setNames(1:9, letters[1:9]), \(seed) x + stimuli(15, seed = seed))
  for (shown in list(tests, layer_differences(compare_layers(many, x, bootstrap = 20)))) {
    expect_no_warning(ggplot2::ggplotGrob(autoplot(shown)))
  }
})

test_that("conditions keep their order, and crossnobis says if it is not whitened", {
  use_python()
  x <- stimuli(12)
  condition <- factor(rep(c("b", "c", "a"), 4), c("c", "none", "b", "a"))
  expected <- dist(rowsum(x, condition) / 4)
  expect_equal(rdm(x, "euclidean", condition = condition)$x, expected, ignore_attr = "call")
  expect_identical(labels(rdm(x, condition = rep(c(10, 9, 1.5), 4))$x), c("1.5", "9", "10"))
  in_runs <- \(n) rdm(x, "crossnobis", condition = condition, run = rep(1:n, each = 12 / n))
  expect_output(print(in_runs(2)[1]), "Not whitened")
  expect_true(attr(in_runs(4), "whitened"))
})

test_that("models in a list keep their labels, and paths meet row names", {
  paths <- unname(photos())
  x <- extract_activations(resnet(), paths, c("layer1", "layer4"), pool_grid(2))
  expect_identical(dim(x$layer4), c(length(paths), 2048L))
  pools <- list(layer1 = pool_random(9), layer4 = "spatial_mean")
  expect_identical(ncol(extract_activations(resnet(), paths, names(pools), pools)$layer1), 9L)
  y <- `rownames<-`(x$layer4, paths)[c(2:length(paths), 1), ]
  store <- write_activations(x, withr::local_tempdir())
  found <- compare_layers(list(a = x, b = store), y, "rsa", layers = "*/layer4")
  expect_equal(found[, 1], c(`a/layer4` = 1, `b/layer4` = 1))
  expect_warning(compare_layers(x, `rownames<-`(y, letters[seq_along(paths)]), "rsa"), "order")
  expect_warning(rdm(list(pair = list(y, y))), "stands for the first")
})
