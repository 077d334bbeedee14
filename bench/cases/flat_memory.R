# Rounds of hook, run, read and remove with 50 MB of activations each, and no call of gc().
source("bench/measure.R")

measure <- reticulate::import("measure")
torch <- reticulate::import("torch")
model <- torch$nn$Sequential(torch$nn$Upsample(scale_factor = 1000), torch$nn$AdaptiveMaxPool1d(1L))
x <- array(1, c(10, 10, 125))

profile <- function(title, rounds, one_round) {
  used <- vapply(seq_len(rounds), function(round) {
    one_round()
    measure$memory("VmRSS")
  }, numeric(1))
  quarters <- tapply(used, cut(seq_len(rounds), 4), max)
  cat("|", title, "|", rounds, "|", paste(round(quarters), collapse = " | "), "|\n")
}

cat("\n| Most MB in use | rounds | 1st quarter | 2nd | 3rd | 4th |\n|---|--:|--:|--:|--:|--:|\n")
profile("hook, run, read, remove", 1000, function() {
  hooks <- hook_outputs(model, layers = "0")
  with_hooks(hooks, run_model(model, x))
  stopifnot(length(activations(hooks)[[1]]) == 12.5e6)
})
profile("an R hook that is handed the tensor", 200, function() {
  with_hooks(Hook(model[[0]], function(module, input, output) NULL), run_model(model, x))
})
profile("hook, run, remove, never read", 200, function() {
  with_hooks(hook_outputs(model, layers = "0"), run_model(model, x))
})
