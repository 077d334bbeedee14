test_that("a snapshot is a collection with positions from 1", {
  holding <- toys()$holding
  snapshot <- Snapshot(holding(1), second = holding(2))
  snapshot_add(snapshot, holding(5), "caf\u00e9")
  weights <- function(x) unname(vapply(x, function(model) model$weight$item(), numeric(1)))
  expect_identical(weights(snapshot), c(1, 2, 5))
  expect_identical(weights(snapshot[-2]), c(1, 5))
  expect_identical(as.data.frame(snapshot)$label, c(NA, "second", "caf\u00e9"))
  expect_identical(snapshot_diff(snapshot, "second", 3)$distance, 3)
  expect_identical(snapshot_restore(snapshot, holding(9), 1)$weight$item(), 1)
  expect_output(print(snapshot), "3 models.*second")
  expect_identical(weights(list(snapshot_pop(snapshot), snapshot[["second"]])), c(5, 2))
  expect_error(snapshot[[3]], "no snapshot 3 among 2")
  expect_error(snapshot_pop(Snapshot()), "empty")

  folder <- withr::local_tempdir()
  file <- snapshot_save(snapshot, folder, state = FALSE, remove = TRUE, indices = 2)
  expect_match(file, "module_2_[0-9T]+Z[.]pt$")
  expect_length(snapshot, 1)
  expect_error(snapshot_load(folder), "trust", class = "torchhooks_store_error")
  expect_identical(weights(snapshot_load(folder, trust = TRUE)), 2)
})

test_that("fine-tuning: the best epoch comes back in a new process, on an unchanged backbone", {
  torch <- use_python()
  model <- freeze(load_model("timm/resnet18.a1_in1k", num_classes = 2), except = "fc")
  x <- withr::with_seed(1, array(stats::rnorm(16 * 3 * 32 * 32), c(16, 3, 32, 32)))
  y <- rep(0:1, 8)
  features <- function(model) extract_activations(model, x, "global_pool")
  before <- features(model)

  snapshot <- Snapshot()
  runner <- Runner(model, "cross_entropy", torch$optim$SGD(named_parameters(model, "fc."), 0.5))
  losses <- numeric()
  register_hook(runner, "batch_end", function(counter, step_count, ...) {
    if (step_count %% 16 == 0) {
      snapshot_add(snapshot, model, paste("epoch", counter))
      losses <<- c(losses, run_batches(Runner(model, "cross_entropy"), x, y)$loss)
    }
  })
  run_batches(runner, x, y, batch_size = 8, epochs = 3)
  expect_identical(features(model), before)
  expect_length(unique(losses), 3)

  folder <- withr::local_tempdir()
  snapshot_save(snapshot, folder)
  restored <- in_new_r(function(folder, best, x, y) {
    library(torchhooks)
    model <- load_model("timm/resnet18.a1_in1k", num_classes = 2)
    snapshot_restore(snapshot_load(folder), model, best)
    list(
      run_batches(Runner(model, "cross_entropy"), x, y)$loss,
      extract_activations(model, x, "global_pool")
    )
  }, folder, paste("epoch", which.min(losses)), x, y)
  expect_identical(restored, list(min(losses), before))
})
