use_pandoc <- function() {
  testthat::skip_if_not_installed("rmarkdown")
  testthat::skip_if_not(rmarkdown::pandoc_available())
}

read_text <- function(file) paste(readLines(file, encoding = "UTF-8"), collapse = "\n")

hostile <- "<script>alert(1)</script> *a*|`r stop()`$x$\\"

test_that("a report is one self-contained file in which names stay text", {
  use_pandoc()
  nn <- use_python()$nn
  model <- nn$Sequential(nn$Conv2d(1L, 2L, 1L))
  model$add_module(hostile, nn$Threshold(99, 0))
  folder <- withr::local_tempdir()
  withr::local_dir(folder)
  expect_silent(model_report(model, array(1:32 / 9, c(2, 1, 4, 4)), "my r\u00e9port.html"))
  expect_length(list.files(all.files = TRUE, no.. = TRUE), 1)
  page <- read_text(list.files())
  expect_no_match(page, "<script>alert", fixed = TRUE)
  expect_no_match(page, "<(img|script|link)[^>]* (src|href)=\"(?!data:)", perl = TRUE)
  expect_match(page, "&lt;script&gt;alert(1)&lt;/script&gt; *a*|`r stop()`$x$\\", fixed = TRUE)
  expect_match(page, "looks dead")
  expect_match(page, ">(model)</td>", fixed = TRUE)
  expect_length(gregexpr("&lt;script&gt;alert(1)", page, fixed = TRUE)[[1]], 3)
  expect_match(page, reticulate::import("platform")$python_version(), fixed = TRUE)
  expect_identical(list(model$training, nrow(list_hooks(model))), list(TRUE, 0L))
})

test_that("a failed report keeps the error's class and the old file", {
  use_pandoc()
  file <- withr::local_tempfile(lines = "old")
  expect_error(
    model_report(in_place_model(), cbind(1), file, "9"), class = "torchhooks_layer_error"
  )
  expect_identical(readLines(file), "old")
})

test_that("tables become real tables in HTML, LaTeX and Word", {
  use_pandoc()
  info <- saved("layer_info")
  markdown <- withr::local_tempfile(
    lines = c(knitr::knit_print(info), knitr::knit_print(saved("findings")))
  )
  for (format in c("html", "latex", "docx")) {
    made <- withr::local_tempfile()
    back <- withr::local_tempfile()
    rmarkdown::pandoc_convert(markdown, format, "markdown", made)
    rmarkdown::pandoc_convert(made, "html", format, back)
    expect_length(gregexpr("<table", read_text(back))[[1]], 2)
    expect_match(read_text(back), ">1x4x6x6<")
  }
})

test_that("a document with cached chunks knits twice to the same quiet output", {
  use_python()
  folder <- withr::local_tempdir()
  writeLines(con = file.path(folder, "doc.Rmd"), c(
    "```{r}", "library(torchhooks)", "```",
    "```{r compute, cache = TRUE}",
    "model <- load_model('timm/resnet18.a1_in1k')",
    "info <- layer_info(model, depth = 1)",
    "values <- extract_activations(model, array(1, c(2, 3, 32, 32)), progress = TRUE)",
    "```",
    "```{r}", "info", "values", "autoplot(values)", "```"
  ))
  knit <- function(folder) {
    setwd(folder)
    noise <- utils::capture.output(type = "message", knitr::knit("doc.Rmd", quiet = TRUE))
    list(readLines("doc.md"), noise)
  }
  first <- in_new_r(knit, folder)
  expect_identical(in_new_r(knit, folder, env = no_python), first)
  expect_match(first[[1]], "layer4 +2x512x1x1", all = FALSE)
  expect_no_match(unlist(first), "Error|Warning|row/s")
})
