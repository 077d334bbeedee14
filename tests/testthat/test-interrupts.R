# Runs each job over and over until a signal comes from outside, and says how that ended.
interrupt_jobs <- function(times, seed) {
  library(torchhooks)
  set.seed(seed)
  torch <- reticulate::import("torch")
  model <- torch$nn$Sequential(torch$nn$Linear(4L, 8L), torch$nn$BatchNorm1d(8L))
  x <- matrix(rnorm(400), ncol = 4)
  y <- matrix(0, 100, 8)
  tensor <- to_tensor(x)
  watch <- function(module, input, output) output[[1]]$abs()$sum()
  loss <- function(output, target) mean((output - target)^2)
  run <- function() run_model(model, x, batch_size = 2)
  backward <- function() run_batches(Runner(model, loss, still), x, y, batch_size = 2)
  still <- torch$optim$SGD(model$parameters(), lr = 0)
  jobs <- list(
    pool = function() extract_activations(model, x, "0", function(t) t$mul(1), batch_size = 1),
    hook = function() with_hooks(Hooks(model, function(m, i, o) to_array(o)), run()),
    edit = function() with_hooks(hook_edit(model, "0", function(value) value * 2), run()),
    loss = function() per_sample_norms(model, x, y, loss, batch_size = 5),
    backward = function() with_hooks(Hooks(model, watch, is_forward = FALSE), backward()),
    direct = function() {
      with_hooks(Hooks(model, watch, is_forward = FALSE), for (i in 1:50) {
        model(tensor)$sum()$backward()
      })
    },
    plain = run,
    endless = function() extract_activations(model, x, "0", function(t) repeat t$mul(1))
  )
  for (job in jobs[-8]) job()
  jobs <- c(rep(jobs[-8], 3), jobs[8])
  once <- function(job) {
    kill <- sprintf("(sleep %.3f; kill -INT %d)", stats::runif(1, 0.01, 0.07), Sys.getpid())
    deadline <- Sys.time() + 10
    ended <- tryCatch(
      {
        system(kill, wait = FALSE)
        while (Sys.time() < deadline) job()
        "lost"
      },
      interrupt = function(condition) "interrupt",
      error = conditionMessage
    )
    # One that was interrupted while it was being made has not reached with_hooks().
    remove_hooks(model)
    hooked <- length(model[[0]]$`_forward_hooks`) + length(model[[1]]$`_forward_hooks`)
    if (model$training && torch$is_grad_enabled() && hooked == 0) ended else "not restored"
  }
  vapply(rep_len(jobs, times), once, character(1))
}

test_that("200 interrupts at random moments all arrive, with the model restored", {
  use_python()
  skip_on_os("windows")
  ended <- in_new_r(interrupt_jobs, 200, 1)
  expect_identical(c(table(ended)), c(interrupt = 200L))
})

test_that("an interrupt waits while the user suspends them", {
  use_python()
  skip_on_os("windows")
  found <- in_new_r(function() {
    model <- reticulate::import("torch.nn")$Identity()
    signal <- function(t) {
      tools::pskill(Sys.getpid(), tools::SIGINT)
      t
    }
    rows <- NULL
    tryCatch(
      {
        suspendInterrupts(
          rows <- torchhooks::extract_activations(model, diag(3), "(model)", signal, 1)[[1]]
        )
        Sys.sleep(5)
      },
      interrupt = function(condition) rows
    )
  })
  expect_identical(found, diag(3))
})

test_that("on Windows, the first R function of an interactive session gets a warning", {
  model <- in_place_model()
  local_mocked_bindings(is_windows = function() TRUE)
  withr::defer(assign("warned_of_interrupts", NULL, envir = the))
  hook <- function(fn) remove_hooks(Hooks(model, fn))
  expect_no_warning(hook(function(...) NULL))
  rlang::local_interactive()
  expect_no_warning(remove_hooks(hook_outputs(model)))
  expect_no_warning(hook(reticulate::py_eval("lambda *args: None")))
  expect_warning(hook(function(...) NULL), "crash R", class = "torchhooks_interrupts_warning")
  expect_no_warning(hook(function(...) NULL))
})
