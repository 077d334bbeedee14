# Runs testthat on the installed package: all of it, or the files that match an argument.
filter <- commandArgs(trailingOnly = TRUE)

# reticulate activates a conda environment twice at each start of Python, which takes seconds in
# every new R process. A virtual environment with the same packages needs no activation.
venv <- tempfile("venv")
flags <- c("--without-pip", "--system-site-packages")
stopifnot(system2(Sys.getenv("RETICULATE_PYTHON"), c("-m", "venv", flags, shQuote(venv))) == 0)
Sys.setenv(
  RETICULATE_PYTHON = file.path(venv, "bin", "python"),
  RETICULATE_CHECK_REQUIRED_PACKAGES = "false"
)

results <- as.data.frame(testthat::test_dir(
  "tests/testthat",
  filter = if (length(filter) > 0) filter,
  package = "torchhooks", load_package = "installed", reporter = "check"
))
if (any(results$skipped)) {
  stop("Everything is installed here, so a skipped test is a failure.")
}
