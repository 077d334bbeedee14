test_that("each kind of result has its plot", {
  skip_if_not_installed("vdiffr")
  vdiffr::expect_doppelganger("layer table", autoplot(saved("layer_info")))
  vdiffr::expect_doppelganger("distributions", autoplot(saved("activations")))
  vdiffr::expect_doppelganger("feature maps", autoplot(saved("activations"), "0", row = 2))
  vdiffr::expect_doppelganger("tokens", autoplot(saved("tokens"), "embeddings"))
  vdiffr::expect_doppelganger("statistics", autoplot(saved("stats")))
  vdiffr::expect_doppelganger("histograms", autoplot(saved("stats"), "hist"))
  vdiffr::expect_doppelganger("grad cam", autoplot(saved("cam")))
  vdiffr::expect_doppelganger("snapshot diff", autoplot(saved("diff")))
  vdiffr::expect_doppelganger("losses", plot(saved("losses")))
})

test_that("pictures are the right way up", {
  values <- saved("activations")
  plot <- autoplot(values, "0", units = 2)
  drawn <- ggplot2::layer_data(plot)
  top_right <- which.max(drawn$x + drawn$y)
  expect_identical(plot$data$value[[top_right]], unname(values[["0"]][1, 2, 1, 6]))
})

test_that("a long network keeps its order and a readable number of labels", {
  values <- saved("activations")[rep(2, 400)]
  names(values) <- paste0("layer", 400:1)
  labels <- ggplot2::get_guide_data(autoplot(values), "y")
  expect_lte(nrow(labels), 30)
  expect_identical(
    labels$.label[c(which.max(labels$y), which.min(labels$y))], c("layer400", "layer1")
  )
})

test_that("a vision transformer's tokens lie on their grid, and clipping is stated", {
  values <- array(0, c(1, 7, 1))
  values[1, , 1] <- c(99, 1:6)
  x <- new_result(
    list(a = values), c("torchhooks_activations", "list"),
    patch_grids = list(a = c(2, 3, 1))
  )
  drawn <- autoplot(x, "a")$data
  expect_identical(drawn$value, 3 * (drawn$y - 1) + drawn$x)
  expect_identical(scale_fill_values(1:1000)$name, "Value")
  expect_match(scale_fill_values(c(1:1000, 1e6))$name, "clipped")
})

test_that("mistakes are named", {
  expect_error(autoplot(saved("activations"), "9"), class = "torchhooks_layer_error")
  expect_error(autoplot(saved("activations"), "0", row = 3), "from 1 to 2")
  expect_error(autoplot(saved("stats"), "pie"), "lines")
})

test_that("results of format 1 print and plot in an R without Python", {
  shown <- in_new_r(function(file) {
    library(torchhooks)
    grDevices::pdf(NULL)
    results <- readRDS(file)
    for (result in results[names(results) != "findings"]) print(autoplot(result))
    c(lengths(lapply(results, utils::capture.output)) > 0, !reticulate::py_available())
  }, normalizePath(test_path("fixtures", "results-v1.rds")), env = no_python)
  expect_true(all(shown))
  expect_length(shown, 9)
})

test_that("results that 0.4.0 saved print, convert and plot in an R without Python", {
  shown <- in_new_r(function(file) {
    library(torchhooks)
    grDevices::pdf(NULL)
    results <- readRDS(file)
    for (result in results[names(results) != "features"]) print(autoplot(result))
    list(
      lines = lengths(lapply(results, utils::capture.output)),
      words = results$surprisal$word, tokens = token_table(results$attention)$token,
      axes = axes(results$features)[["0"]], has_python = reticulate::py_available()
    )
  }, normalizePath(test_path("fixtures", "results-0.4.0.rds")), env = no_python)
  expect_length(shown$lines, 17)
  expect_true(all(shown$lines > 0))
  expect_equal(shown$words, c("One,", "two,", "Hi", "there"))
  expect_equal(shown$tokens, c("Hi", " there"))
  expect_equal(shown$axes, c("row", "feature"))
  expect_false(shown$has_python)
})
