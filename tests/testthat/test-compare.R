random_layers <- function(rows = 20) {
  withr::local_seed(1)
  one <- function(width) matrix(rnorm(rows * width), rows, dimnames = list(paste0("é", 1:rows)))
  list(a = one(5), b = one(30))
}

test_that("distances and RSA are R's own", {
  use_python()
  x <- random_layers()
  found <- rdm(x, "euclidean")
  expect_equal(found$b, dist(x$b), ignore_attr = "call")
  expect_equal(c(rdm(x)$a), c(as.dist(1 - cor(t(x$a)))))
  expect_identical(hclust(found$a)$labels, rownames(x$a))
  expect_s3_class(found[2], "torchhooks_rdm")

  expected <- cor(dist(x$a), dist(x$b, "manhattan"), method = "spearman")
  shuffled <- dist(x$b[20:1, ], "manhattan")
  for (y in list(shuffled, as.matrix(shuffled), list(ratings = shuffled))) {
    expect_equal(compare_layers(x, y, "rsa", "euclidean")[["a", 1]], expected)
  }
  expect_error(compare_layers(x, shuffled), "'rsa'", class = "torchhooks_input_error")
})

test_that("rows are matched by name, and input may be as users have it", {
  use_python()
  x <- random_layers()
  found <- compare_layers(x)
  expect_identical(dimnames(found), list(c("a", "b"), c("a", "b")))
  store <- write_activations(x, withr::local_tempdir())
  for (y in list(x$b[20:1, ], as.data.frame(x$b[20:1, ]), unname(x$b), dist(x$b))) {
    expect_equal(compare_layers(store, y)[, 1], found[, "b"])
  }
  whole <- matrix(1:60 %% 7L, 20)
  expect_equal(compare_layers(x, whole), compare_layers(x, as.data.frame(whole + 0)))
  expect_error(compare_layers(x, x$b[-3, ]), "Only 'a' of `x` has 'é3'")
  expect_error(compare_layers(x, replace(x$b, 24, NA)), "first in row 4 \\('é4'\\)")
  expect_error(compare_layers(unname(x)), "distinct names")
  expect_warning(flat <- compare_layers(x, rep(1, 20)), class = "torchhooks_warning")
  expect_identical(c(flat), c(NA_real_, NA))
})

test_that("automatic row numbers that reorder the rows are pointed out", {
  use_python()
  shuffled <- iris[c(20:1), 1:4]
  numbered <- `rownames<-`(as.matrix(shuffled), 1:20)
  expect_warning(compare_layers(shuffled, numbered), "only automatic")
})

test_that("intervals are repeatable, and stay with their cells", {
  use_python()
  x <- random_layers()
  run <- function() {
    set_seed(1)
    compare_layers(x, x$a, bootstrap = 50)
  }
  found <- run()
  expect_identical(run(), found)
  expect_named(as.data.frame(found), c("x", "y", "similarity", "lower", "upper"))
  expect_identical(attr(t(found), "lower"), t(attr(found, "lower")))
  expect_identical(1 - found, 1 - found[, , drop = FALSE])
  expect_output(print(found), "20 rows, with 95% bootstrap intervals")
})

test_that("the kind of outcome decides the probe", {
  use_python()
  x <- list(petals = iris[3:4])
  run <- function(...) {
    set_seed(1)
    probe_layers(x, ...)
  }
  found <- run(iris$Species)
  expect_named(found, c("layer", "metric", "score", "se", "control"))
  expect_gt(found$score, 0.9)
  expect_identical(sort(unique(attr(found, "fold"))), 1:5)
  expect_equal(run(as.character(iris$Species)), found)
  expect_equal(run(factor(iris$Species, c("unused", levels(iris$Species)))), found)
  expect_identical(run(as.integer(iris$Species))$metric, "r_squared")
  several <- run(iris[1:2], groups = rep(1:30, 5))
  expect_identical(attr(several, "columns")$column, names(iris)[1:2])
  expect_equal(mean(attr(several, "columns")$score), several$score)
  expect_warning(run(replace(iris$Species, 2, NA)), "1 row with a missing outcome")
})

test_that("a named outcome is matched by name", {
  use_python()
  x <- random_layers(30)["a"]
  outcome <- rev(x$a[, 1])
  expect_gt(probe_layers(x, outcome)$score, 0.99)
  expect_error(probe_layers(x, outcome, groups = rep(1:10, 3)), "names too")
})

test_that("tokens are probed and ranked", {
  texts <- paste(rep(c("A cat", "The tall dog", "Zoë"), 3), rep(c("ran", "sat", "ate"), each = 3))
  x <- extract_activations(minilm(), texts, "encoder")
  tokens <- token_table(x)
  found <- probe_layers(x, is.na(tokens$word), folds = 3)
  expect_identical(list(found$score, attr(found, "by")), list(1, "token"))
  is_verb <- lapply(strsplit(texts, " "), `%in%`, c("ran", "sat", "ate"))
  expect_identical(attr(probe_layers(x, is_verb, folds = 3), "by"), "word")

  top <- top_rows(x, "encoder", units = c(9, 2), n = 2)
  expect_identical(top$unit, c(9L, 9L, 2L, 2L))
  expect_identical(top$value, x$encoder[cbind(top$row, top$position, top$unit)])
  expect_identical(top$value[[1]], max(x$encoder[, , 9], na.rm = TRUE))
  places <- match(paste(top$row, top$position), paste(tokens$row, tokens$position))
  expect_identical(top$token, tokens$token[places])
  expect_identical(autoplot(top)$data$token, sub("##", "", top$token))
})

test_that("top rows show their photos, also from a store", {
  store <- extract_activations(resnet(), photos(), "fc", path = withr::local_tempdir())
  top <- top_rows(store, "fc", 286, 2)
  expect_identical(top$name[[1]], "cat")
  expect_identical(top_rows(read_activations(store), "fc", 286, 2), top)
  rasters <- function(plot) sum(vapply(plot$layers, \(l) inherits(l$geom, "GeomRasterAnn"), TRUE))
  expect_identical(rasters(autoplot(top)), 2L)
  attr(top, "files") <- NULL
  expect_identical(c(rasters(autoplot(top)), rasters(autoplot(top, input = photos()))), c(0L, 2L))
})

test_that("top rows find their own photos among the input, whichever rows were ranked", {
  paths <- unname(photos())
  top <- top_rows(extract_activations(resnet(), paths, "fc")[2:1, ], "fc", 286, 2)
  for (input in list(NULL, paths, rev(paths))) {
    shown <- listed_images(top, top, input)
    expect_identical(basename(as.character(shown)), basename(paths[2:1][top$row]))
  }
})

test_that("a plot of distances takes its rows by name", {
  use_python()
  distances <- rdm(as.matrix(mtcars))
  by_name <- autoplot(distances, row = c("Valiant", "Mazda RX4"))
  expect_identical(by_name$data, autoplot(distances, row = c(6, 1))$data)
})

test_that("saved comparisons print and plot without Python", {
  use_python()
  x <- random_layers()
  results <- list(
    compare_layers(x), rdm(x), probe_layers(x, x$a[, 1]), top_rows(x, "a"),
    compare_layers(x, x$a, "rsa", bootstrap = 20)
  )
  shown <- in_new_r(function(results) {
    library(torchhooks)
    grDevices::pdf(NULL)
    for (result in results) print(plot(result))
    c(lengths(lapply(results, utils::capture.output)) > 1, !reticulate::py_available())
  }, results, env = no_python)
  expect_true(all(shown))
})
