lints <- lintr::lint_dir(".", exclusions = list(".dev", "site"))
print(lints)

# man/ and NAMESPACE must be what roxygen2 makes of the sources.
copy <- tempfile()
dir.create(copy)
invisible(file.copy(c("DESCRIPTION", "NAMESPACE", "R", "man"), copy, recursive = TRUE))
suppressMessages(roxygen2::roxygenise(copy))
sums <- function(root) {
  files <- c("NAMESPACE", file.path("man", list.files(file.path(root, "man"), "[.]Rd$")))
  paste(files, tools::md5sum(file.path(root, files)))
}
stale <- !identical(sums("."), sums(copy))
if (stale) {
  message("man/ or NAMESPACE is out of date. Run `make docs`.")
}
quit(status = as.integer(stale || length(lints) > 0))
