ways <- list(
  ours = function(model) run_model(model, cbind(3)),
  direct = function(model) model(to_tensor(cbind(3))),
  backward = function(model) model(to_tensor(cbind(3)))$sum()$backward()
)

test_that("what a hook returns never reaches the model", {
  layer <- linear(2)
  seen <- NULL
  hook <- local_hooks(Hook(layer, function(module, input, output) seen <<- output * 10))
  output <- layer(to_tensor(3))
  output$backward()
  expect_identical(
    to_array(list(output, seen, layer$weight$grad)), list(array(6), array(60), cbind(3))
  )
  expect_identical(activations(hook), array(60))
})

for (way in names(ways)) {
  test_that(paste("an error keeps its class, fields and layer:", way), {
    model <- hooked(way, function() rlang::abort("planted", "my_error", code = 7))
    error <- tryCatch(ways[[way]](model), my_error = identity)
    expect_s3_class(error, "torchhooks_error")
    expect_match(conditionMessage(error), "layer 'inner': planted")
    expect_identical(list(error$layer, error$code), list("inner", 7))
    expect_left_clean(model)
  })

  test_that(paste("an outer handler waits for Python to return:", way), {
    model <- hooked(way, function() warning(warningCondition("planted", class = "my_warning")))
    expect_identical(tryCatch(ways[[way]](model), my_warning = function(w) w$layer), "inner")
    expect_left_clean(model)

    model <- hooked(way, function() message("planted"))
    expect_identical(tryCatch(ways[[way]](model), message = conditionMessage), "planted\n")
    expect_left_clean(model)
  })

  test_that(paste("any other jump becomes an error:", way), {
    model <- hooked(way, function() invokeRestart("out"))
    expect_error(withRestarts(ways[[way]](model), out = function() NULL), "jump out")
    expect_left_clean(model)
  })

  test_that(paste("an interrupt unwinds Python first:", way), {
    model <- hooked(way, rlang::interrupt)
    expect_identical(tryCatch(ways[[way]](model), interrupt = function(e) "stopped"), "stopped")
    expect_left_clean(model)
  })
}

test_that("held conditions all arrive, in order, even before an error", {
  model <- hooked("ours", function() {
    message("one")
    warning("two")
    stop("three")
  })
  log <- character()
  note <- function(condition) {
    log <<- c(log, sub(".*: |\n", "", conditionMessage(condition)))
    rlang::cnd_muffle(condition)
  }
  try(withCallingHandlers(ways$ours(model), condition = note), silent = TRUE)
  expect_identical(log, c("one", "two", "three"))
})

test_that("Ctrl-C inside Python is an R interrupt", {
  model <- toys()$Careful(toys()$Interrupted())
  outcome <- tryCatch(extract_activations(model, cbind(1)), interrupt = function(e) "stopped")
  expect_identical(outcome, "stopped")
  expect_identical(length(model$inner$`_forward_hooks`), 0L)
  expect_left_clean(model)
})

test_that("a call from another thread is refused, not left waiting", {
  model <- hooked("direct", function() NULL)
  expect_match(toys()$error_on_another_thread(model, to_tensor(3)), "'inner'.*another thread")
})

test_that("our own conditions have their classes when the model is called directly", {
  model <- in_place_model()
  x <- to_tensor(cbind(3))
  with_hooks(hook_ablate(model, "0", 5), expect_error(model(x), class = "torchhooks_shape_error"))
  with_hooks(Recorder(model, max_bytes = 1), {
    expect_warning(model(x), class = "torchhooks_full_warning")
  })
})

test_that("a model with an R hook can be copied and saved", {
  model <- in_place_model()
  local_hooks(Hooks(model, function(...) stop("must not be copied")))
  file <- withr::local_tempfile()
  use_python()$save(model, file)
  expect_identical(run_model(use_python()$load(file, weights_only = FALSE), cbind(3)), cbind(3, 0))
})
