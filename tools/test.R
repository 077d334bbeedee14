# Runs testthat on the installed package: all of it, or the files that match FILTER.
filter <- Sys.getenv("FILTER")
results <- as.data.frame(testthat::test_dir(
  "tests/testthat",
  filter = if (nzchar(filter)) filter,
  package = "torchhooks", load_package = "installed", reporter = "check"
))
if (any(results$skipped)) {
  stop("Everything is installed here, so a skipped test is a failure.")
}
