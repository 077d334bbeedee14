library(torchhooks)

measure <- reticulate::import("measure")

# As measure.compare(), with R's garbage collected between runs and off the clock.
compare <- function(title, jobs, rounds = 9) {
  peak <- function(job) {
    job()
    gc()
    before <- measure$start_peak()
    job()
    measure$memory("VmHWM") - before
  }
  peaks <- lapply(jobs, peak)
  times <- lapply(jobs, function(job) numeric())
  for (name in withr::with_seed(1, replicate(rounds, sample(names(jobs))))) {
    times[[name]] <- c(times[[name]], system.time(jobs[[name]]())[["elapsed"]])
  }
  invisible(measure$report(title, times, peaks))
}

expect_close <- function(found, expected) {
  stopifnot(isTRUE(all.equal(found, expected, tolerance = 1e-4, check.attributes = FALSE)))
}
