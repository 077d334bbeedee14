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

test_that("statistics that span orders of magnitude get a log scale, but for the share near zero", {
  rows <- data.frame(step = 1:4, layer = "a", mean = c(1, -1, 1e4, 1), sd = c(1, 10, 1e4, 100))
  stats <- new_result(cbind(rows, near_zero = 0:3 / 4), "torchhooks_stats_table")
  built <- ggplot2::ggplot_build(autoplot(stats))
  heights <- split(built$data[[1]]$y, built$data[[1]]$PANEL)
  expect_equal(diff(heights[[2]][c(2, 4, 3)]), log(c(10, 100)), tolerance = 0.01)
  expect_identical(heights[[3]], 0:3 / 4)
  expect_contains(built$layout$panel_params[[2]]$y$get_labels(), c("10", "1000"))
  expect_identical(ggplot2::layer_data(autoplot(stats, log = FALSE))$y[1:4], rows$mean)
})

test_that("a comparison's axes have the models' names, and an unnamed class is a position", {
  features <- function(model) extract_activations(model, x, c("layer1", "layer2"), "spatial_mean")
  x <- array(sin(1:18432), c(6, 3, 32, 32))
  one <- other <- features(resnet())
  titles <- function(...) unname(unlist(ggplot2::get_labs(autoplot(...))[c("y", "x")]))
  expected <- paste("resnet18.a1_in1k", c("(one)", "(other)"))
  expect_identical(titles(compare_layers(one, other)), expected)
  expect_equal(compare_layers(one, other), compare_layers(other, one))
  expect_output(print(attribution(linear(1:2), cbind(1:2), 1)), "class at position 1")
})
