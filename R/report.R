#' Write an HTML report on a model
#'
#' One self-contained page with the model's totals, layer table and costs, the health of its
#' activations on `x`, feature maps, and the versions used. The model is left as it was.
#'
#' To change the page, start from the same document:
#' `rmarkdown::draft("report.Rmd", "model-report", package = "torchhooks")`.
#'
#' @inheritParams run_model
#' @param file The HTML file to write. Nothing else is written outside the temporary folder.
#' @param layers Paths or globs of the layers to examine. By default, the model's direct children.
#' @returns `file`, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true" && rmarkdown::pandoc_available()
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$ReLU(), nn$Linear(8L, 3L))
#' file <- model_report(model, iris[1:4], tempfile(fileext = ".html"))
#' unlink(file)
#' @export
model_report <- function(model, x, file, layers = NULL) {
  rlang::check_installed(c("rmarkdown", "htmltools"), "to write a report.")
  check_alive(list(as_model(model), as_input(x, model), as_strings(layers)))
  path <- as_path(file)
  other_format <- grepl("[.](pdf|docx?|r?md)$", path, ignore.case = TRUE)
  ok <- dir.exists(dirname(path)) && !dir.exists(path) && !other_format
  check_that(ok, "an HTML file in a folder that exists", file, "file", environment())

  folder <- withr::local_tempdir()
  template <- file.path("rmarkdown", "templates", "model-report", "skeleton", "skeleton.Rmd")
  file.copy(system.file(template, package = "torchhooks"), folder)
  # Its chunk labels are its own, also when it is made from within another document.
  withr::local_options(knitr.duplicate.label = "allow", rlang_backtrace_on_error_report = "none")
  inputs <- list2env(list(model = model, x = x, layers = layers), parent = globalenv())
  page <- rmarkdown::render(file.path(folder, "skeleton.Rmd"), envir = inputs, quiet = TRUE)
  if (!file.copy(page, path, overwrite = TRUE)) {
    abort_torchhooks("store", paste0("Could not write '", path, "'."))
  }
  invisible(file)
}
