# Whole new R processes, so the peak memory is theirs and not this one's.
measure <- reticulate::import("measure")
peak <- "cat(gsub('[^0-9]', '', grep('VmHWM', readLines('/proc/self/status'), value = TRUE)))"
scripts <- c(
  `reticulate imports torch` = "torch <- reticulate::import('torch')",
  `torchhooks, to its first hook` = paste(
    "library(torchhooks)",
    "hooks <- hook_outputs(reticulate::import('torch')$nn$Linear(2L, 2L))",
    sep = "; "
  ),
  `reticulate imports fastai's hooks` = "hook <- reticulate::import('fastai.callback.hook')"
)
times <- peaks <- lapply(scripts, function(script) numeric())
for (name in rep(names(scripts), 9)) {
  file <- tempfile()
  writeLines(c(scripts[[name]], peak), file)
  seconds <- system.time(kilobytes <- system2("Rscript", file, stdout = TRUE))[["elapsed"]]
  times[[name]] <- c(times[[name]], seconds)
  peaks[[name]] <- as.double(kilobytes) * 1024 / 1e6
}
invisible(measure$report("A new R process", times, peaks))
