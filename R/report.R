#' Write a report on a model
#'
#' One self-contained page, fit for a paper's appendix. It says which checkpoint, precision,
#' preprocessing and versions were used, and shows the input, the top predictions, the graph, a
#' layer table of about a page, and the health of the activations. Then come the analyses that fit:
#' class maps for a convolutional network, attention for a transformer, surprisal and the logit lens
#' for a language model, and attributions for a table or a text classifier. With 10 rows or more, it
#' shows how alike the layers are. The model is left as it was.
#'
#' [model_overview()] gives the same results as a list. To change the page, start from the same
#' document: `rmarkdown::draft("report.Rmd", "model-report", package = "torchhooks")`.
#'
#' @inheritParams run_model
#' @param file The file to write: Word if it ends in `.docx`, and otherwise HTML. Nothing else is
#'   written outside the temporary folder.
#' @param layers Addresses or globs of the layers to examine. By default, a transformer's blocks, or
#'   else the model's direct children.
#' @returns `file`, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true" && rmarkdown::pandoc_available()
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$ReLU(), nn$Linear(8L, 3L))
#' file <- model_report(model, iris[1:4], tempfile(fileext = ".html"))
#' unlink(file)
#' @export
model_report <- function(model, x, file, layers = NULL) {
  rlang::check_installed("rmarkdown", "to write a report.")
  path <- as_path(file)
  other_format <- grepl("[.](pdf|doc|r?md)$", path, ignore.case = TRUE)
  ok <- dir.exists(dirname(path)) && !dir.exists(path) && !other_format
  check_that(ok, "an HTML or Word file in a folder that exists", file, "file", environment())
  inputs <- list2env(list(overview = model_overview(model, x, layers)), parent = globalenv())

  folder <- withr::local_tempdir()
  template <- file.path("rmarkdown", "templates", "model-report", "skeleton", "skeleton.Rmd")
  file.copy(system.file(template, package = "torchhooks"), folder)
  # Its chunk labels are its own, also when it is made from within another document.
  withr::local_options(knitr.duplicate.label = "allow", rlang_backtrace_on_error_report = "none")
  format <- if (grepl("[.]docx$", path, ignore.case = TRUE)) "word_document" else "html_document"
  page <- rmarkdown::render(file.path(folder, "skeleton.Rmd"), format, envir = inputs, quiet = TRUE)
  if (!file.copy(page, path, overwrite = TRUE)) {
    abort_torchhooks("store", paste0("Could not write '", path, "'."))
  }
  invisible(file)
}
