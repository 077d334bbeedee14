test_that("a CNN learns the digits, watched by an R hook and statistics", {
  torch <- use_python()
  nn <- torch$nn
  digits <- reticulate::import("sklearn.datasets")$load_digits()
  x <- array(digits$images / 16, c(1797, 1, 8, 8))
  model <- nn$Sequential(nn$Conv2d(1L, 8L, 3L), nn$ReLU(TRUE), nn$Flatten(), nn$Linear(288L, 10L))
  runner <- Runner(model, "cross_entropy", torch$optim$Adam(model$parameters(), 0.01))
  calls <- 0
  stats <- hook_stats(model, every = 10, grad = TRUE)
  counter <- Hook(model[[3]], function(...) calls <<- calls + 1)
  losses <- with_hooks(list(stats, counter), {
    run_batches(runner, x, factor(digits$target), 64, epochs = 3, shuffle = TRUE)
  })
  expect_identical(c(calls, nrow(losses), sum(losses$rows), max(losses$epoch)), c(87, 87, 5391, 3))
  expect_gt(mean(max.col(run_model(model, x)) - 1 == digits$target), 0.9)
  table <- as.data.frame(stats)
  expect_named(table, c("step", "layer", "mean", "sd", "near_zero", "nonfinite", "grad_norm"))
  expect_identical(unique(table$step), seq(1, 81, 10))
  expect_output(print(summary(stats)), "No watched layer looks dead")
})

test_that("summary() diagnoses a broken network", {
  nn <- use_python()$nn
  model <- nn$Sequential(linear(-1), nn$ReLU(), nn$Linear(1L, 1L), nn$Tanh())
  runner <- Runner(model, "mse", use_python()$optim$SGD(model$parameters(), 0.1))
  register_hook(runner, "batch_end", function(counter, ...) {
    if (counter == 3) model[[2]]$bias$data$fill_(NaN)
  })
  stats <- hook_stats(model, c("1", "2", "3"))
  with_hooks(stats, run_batches(runner, cbind(1:4), 1:4, epochs = 5))
  findings <- summary(stats)
  expect_identical(
    paste(findings$layer, findings$problem, findings$step), c("2 nonfinite 4", "1 dead 1")
  )
  expect_output(print(findings), "Layer '1': dead since step 1")
})

test_that("the runner's events reach R, and an R loss works", {
  runner <- Runner(linear(2), list(gap = function(output, target) (output - target)$abs()$sum()))
  log <- list()
  start <- register_hook(runner, "batch_start", function(counter, step_count, batch_size, data) {
    log[[length(log) + 1]] <<- c(counter, step_count, batch_size, to_array(data[[1]]))
    remove_hooks(start)
  })
  runner$register_batch_end_hook(function(counter, step_count, batch_size, data, pred, losses) {
    log[[length(log) + 1]] <<- c(step_count, to_array(pred), losses$gap)
  })
  losses <- run_batches(runner, cbind(1:3), cbind(c(0, 0, 1)), batch_size = 2)
  expect_identical(log, list(c(1, 0, 2, 1, 2), c(2, 2, 4, 6), c(3, 6, 5)))
  expect_named(losses, c("epoch", "batch", "rows", "loss", "gap"))
  expect_error(register_hook(runner, "fit_end", print), "'batch_end', 'batch_start'")
  expect_output(print(runner), "evaluates Linear")
})

test_that("register_hook() works on modules and optimizers", {
  layer <- linear(2)
  tenfold <- function(module, args) list(to_array(args[[1]]) * 10)
  with_hooks(
    register_hook(layer, "forward_pre", tenfold), expect_equal(run_model(layer, 3)[[1]], 6)
  )
  with_hooks(register_hook(layer, "forward_pre", tenfold, modify = TRUE), {
    expect_equal(run_model(layer, 3)[[1]], 60)
  })

  optimizer <- use_python()$optim$SGD(layer$parameters(), 1)
  weights <- NULL
  register_hook(optimizer, "step_post", function(...) weights <<- c(weights, layer$weight$item()))
  run_batches(Runner(layer, function(output, target) output$sum(), optimizer), cbind(1), epochs = 2)
  expect_identical(weights, c(1, 0))
})

test_that("register_hook() works on a PackageExporter", {
  torch <- use_python()
  exporter <- torch$package$PackageExporter(withr::local_tempfile())
  log <- character()
  note <- function(tag) {
    function(from, name) log <<- c(log, paste(tag, name, class(from)[[1]] == class(exporter)[[1]]))
  }
  register_hook(exporter, "intern", note("a"))
  register_hook(exporter, "intern", note("b"))
  exporter$intern("**")
  exporter$save_source_string("first", "")
  exporter$save_source_string("second", "")
  exporter$close()
  expect_identical(log, paste(c("a", "b"), rep(c("first", "second"), each = 2), TRUE))
})

test_that("register_hook() can change a graph layer's input", {
  use_python()
  layer <- reticulate::import("torch_geometric.nn")$SimpleConv()
  graph <- list(x = cbind(c(1, 2, 3)), edge_index = rbind(c(0, 1), c(1, 2)))
  expect_identical(run_model(layer, graph), cbind(c(0, 1, 2)))
  tenfold <- function(module, inputs) {
    keywords <- inputs[[length(inputs)]]
    keywords$x <- lapply(keywords$x, function(x) to_array(x) * 10)
    inputs[[length(inputs)]] <- keywords
    inputs
  }
  local_hooks(register_hook(layer, "propagate_forward_pre", tenfold, modify = TRUE))
  expect_identical(run_model(layer, graph), cbind(c(0, 10, 20)))
})

test_that("factor levels that contradict the model's classes are refused", {
  runner <- Runner(resnet(), "cross_entropy")
  expect_error(run_batches(runner, photos()[2], factor("espresso")), "level 1 .* class 968")
  expect_lt(run_batches(runner, photos()[2], 967)$loss, 0.1)
})

test_that("a factor whose codes may not be the classes gives one warning", {
  model <- use_python()$nn$Linear(4L, 3L)
  runner <- Runner(model, "cross_entropy")
  two <- droplevels(iris[51:150, ])
  warned <- capture_warnings(found <- run_batches(runner, two[1:4], two$Species))
  expect_match(warned, "2 levels.*3 classes")
  expect_length(warned, 1)
  expect_identical(found, run_batches(runner, two[1:4], rep(0:1, each = 50)))
  expect_warning(
    per_sample_norms(model, two[1:4], two$Species, "cross_entropy"),
    class = "torchhooks_levels_warning"
  )
  expect_warning(run_batches(Runner(linear(1), "mse"), cbind(1:3), factor(c(4, 6, 8))), "3 levels")
  expect_no_warning(run_batches(runner, two[1:4], iris$Species[51:150]))
  expect_no_warning(run_batches(runner, two[1:4], factor(rep(0:1, each = 50))))
  expect_no_warning(run_batches(Runner(linear(1), "bce_with_logits"), cbind(1:100), two$Species))
})

test_that("validation data is matched by name and label, and reaches the end of each epoch", {
  model <- linear(matrix(sin(1:12), 3))
  runner <- Runner(model, "cross_entropy", use_python()$optim$SGD(model$parameters(), 0.01))
  seen <- NULL
  register_hook(runner, "epoch_end", function(counter, step_count, losses) {
    seen <<- rbind(seen, c(counter, step_count, losses$valid_loss))
  })
  valid <- droplevels(iris[141:150, ])
  losses <- run_batches(
    runner, iris[1:4], iris$Species, 75,
    epochs = 2, x_valid = valid[4:1], y_valid = valid$Species
  )
  logits <- run_model(model, valid[1:4])
  expected <- mean(log(rowSums(exp(logits))) - logits[, 3])
  expect_equal(losses$valid_loss[3:4], c(NA, expected), tolerance = 1e-5)
  expect_equal(seen, cbind(1:2, c(150, 300), losses$valid_loss[c(2, 4)]))
  expect_s3_class(ggplot2::ggplot_build(autoplot(losses))$data[[2]], "data.frame")
  expect_error(
    run_batches(runner, iris[1:4], iris$Species, x_valid = iris[1, 1:4], y_valid = "rose"), "'rose'"
  )
  expect_error(
    run_batches(runner, valid[1:4], 1:10, x_valid = valid[1:4], y_valid = valid[5]), "numbers"
  )
})

test_that("a Learner's own outcome comes in the batches and order that are asked for", {
  made <- iris_learner()
  losses <- function(y) {
    set_seed(1)
    run_batches(Runner(made$learn, "cross_entropy"), made$data, y, 50, shuffle = TRUE)
  }
  expect_equal(losses(NULL)$rows, c(50, 50, 50))
  expect_equal(losses(NULL), losses(iris$Species))
})

test_that("several outcomes are matched by name", {
  runner <- Runner(linear(matrix(sin(1:4), 2)), "mse")
  valid <- function(y) run_batches(runner, iris[1:2], iris[3:4], x_valid = iris[1:2], y_valid = y)
  expect_identical(valid(iris[4:3]), valid(iris[3:4]))
  expect_error(valid(iris[1:2]), "`y_valid` has no column 'Petal.Length'")

  tabular <- reticulate::import("fastai.tabular.all")
  loaders <- tabular$TabularDataLoaders$from_df(
    as_pandas(iris),
    cont_names = names(iris)[1:2], y_names = names(iris)[3:4]
  )
  runner <- Runner(tabular$tabular_learner(loaders, layers = list(4L)), "mse")
  expect_equal(run_batches(runner, iris, iris[4:3]), run_batches(runner, iris), tolerance = 1e-5)
})

test_that("a Learner's outcome is matched by label", {
  made <- iris_learner()
  loss <- function(y) run_batches(Runner(made$learn, "cross_entropy"), made$data, y, 150)$loss
  expected <- loss(as.integer(iris$Species) - 1)
  expect_identical(loss(factor(iris$Species, rev(levels(iris$Species)))), expected)
  expect_identical(loss(as.character(iris$Species)), expected)
  expect_error(loss(replace(as.character(iris$Species), 1, "rose")), "'rose'.* not a class")
  runner <- Runner(made$learn, "cross_entropy")
  expect_error(
    run_batches(runner, made$data, iris$Species, x_valid = made$data, y_valid = factor("rose")),
    "'rose'.* not a class"
  )
})
