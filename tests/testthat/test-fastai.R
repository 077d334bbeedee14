test_that("a tabular Learner trains with an R hook and statistics", {
  learn <- iris_learner()$learn
  steps <- integer()
  callback <- HookCallback("layers.1.0", every = 5, hook = function(module, input, output) {
    steps <<- c(steps, learn$train_iter)
    dim(to_array(output))
  })
  stats <- ActivationStats(with_hist = TRUE, every = 2)
  expect_output(print(stats), "not yet used")
  learn$fit(2L, 0.05, cbs = list(callback, stats))
  expect_identical(steps, c(0L, 5L, 10L, 15L))
  expect_identical(callback$hooks$stored, list(layers.1.0 = c(12L, 3L)))
  expect_identical(unique(as.data.frame(stats)$step), seq(1, 19, 2))
  expect_s3_class(summary(stats), "torchhooks_findings")
  expect_s3_class(ggplot2::ggplot_build(autoplot(stats, "hist"))$plot, "ggplot")
  expect_identical(nrow(list_hooks(learn)), 0L)
})

test_that("an error in the hook ends the fit cleanly, and export still works", {
  learn <- iris_learner()$learn
  learn$add_cb(HookCallback(hook = function(...) rlang::abort("planted", "my_error")))
  expect_error(learn$fit(1L), "planted", class = "my_error")
  expect_identical(nrow(list_hooks(learn)), 0L)
  learn$export()
  file <- file.path(as.character(learn$path), "export.pkl")
  expect_null(use_python()$load(file, weights_only = FALSE)$hook$hook)
})

test_that("a Learner supplies its own batch, labels and preprocessing", {
  made <- iris_learner()
  learn <- made$learn
  expect_identical(sum(layer_info(learn)$params), count_params(learn))
  expect_identical(class_names(learn), levels(iris$Species))
  rows <- made$data[c(1, 60, 150), -5]
  expected <- run_model(learn, list(cbind(as.double(rows$Wide)), rows[1:4]))
  rownames(expected) <- rownames(rows)
  expect_equal(run_model(learn, rows), expected)
  expect_equal(extract_activations(learn, rows, "layers")$layers, expected)
  expect_identical(nrow(extract_activations(learn, learn$dls$train, "layers")$layers), 120L)
})
