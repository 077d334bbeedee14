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
  expect_match(page, ">dead</td>")
  expect_length(gregexpr("&lt;script&gt;alert(1)", page, fixed = TRUE)[[1]], 3)
  expect_match(page, reticulate::import("platform")$python_version(), fixed = TRUE)
  expect_identical(list(model$training, nrow(list_hooks(model))), list(TRUE, 0L))
})

test_that("a report takes relative paths, and says what was run on what", {
  use_pandoc()
  withr::local_dir(withr::local_tempdir())
  file.copy(photos()[["cat"]], "cat.png")
  model_report(resnet(), "cat.png", "report.docx")
  rmarkdown::pandoc_convert("report.docx", "plain", "docx", "report.txt", wd = ".")
  page <- read_text("report.txt")
  for (fact in c("timm/resnet18.a1_in1k", "[0-9a-f]{40}", "float32", "0.485", "Egyptian cat")) {
    expect_match(page, fact)
  }
  expect_match(page, "Class maps")
  expect_no_match(page, "Attention|Surprisal|Similarity")
})

test_that("a language model's report keeps newlines and code fences as text", {
  use_pandoc()
  use_python()
  model <- load_model("distilbert/distilgpt2", pretrained = FALSE, n_layer = 2, n_embd = 24)
  file <- withr::local_tempfile(fileext = ".html")
  model_report(model, c("One\n```{r}\nstop()\n```\n# <b>Two</b>", paste("Text", 1:9)), file)
  page <- read_text(file)
  expect_match(page, "```\\{r\\}\\sstop\\(\\)\\s```\\s# &lt;b&gt;Two")
  for (part in c("random weights", "Attention", "Surprisal", "Logit lens", "Similarity of")) {
    expect_match(page, part)
  }
})

test_that("an overview fits a Learner's table, a sound, and a data loader", {
  own <- iris_learner()
  found <- model_overview(own$learn, own$data)
  expect_identical(dim(found$attribution), c(100L, 5L))
  expect_match(found$predictions[[2]], "setosa")

  torch <- use_python()
  nn <- torch$nn
  model <- nn$Sequential(nn$Conv1d(1L, 2L, 9L), nn$AdaptiveAvgPool1d(1L), nn$Flatten())
  found <- model_overview(model, as_sounds(list(a = sin(1:800 / 5)), 8000))
  expect_identical(dim(found$class_maps), c(1L, 800L))
  expect_s3_class(autoplot(found, "input"), "ggplot")

  data <- torch$utils$data
  found <- model_overview(model, data$DataLoader(data$TensorDataset(torch$randn(12L, 1L, 30L))))
  expect_identical(attr(found$similarity, "rows"), 12)
  expect_null(found$notes)
})

test_that("the table is folded to a page, and still adds up", {
  nn <- use_python()$nn
  blocks <- lapply(1:50, function(i) nn$Sequential(nn$Linear(4L, 4L), nn$ReLU()))
  found <- model_overview(do.call(nn$Sequential, blocks), iris[1:2, 1:4])$table
  expect_identical(found$Layer, c("0 to 49", "Total"))
  expect_identical(found$Parameters, c("1k", "1k"))
  unequal <- lapply(4:63, function(i) nn$Linear(i, i + 1L))
  found <- model_overview(do.call(nn$Sequential, unequal), iris[1:2, 1:4])$table
  expect_identical(found$Layer[40:41], c("21 more lines", "Total"))
})

test_that("statistics without data do not claim health", {
  stats <- local_hooks(hook_stats(in_place_model()))
  expect_output(print(suppressWarnings(summary(stats))), "nothing is known")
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

test_that("a narrow table still gives its longest names the widest column", {
  use_pandoc()
  columns <- list(Layer = "transformer.h.10", SD = "1")
  markdown <- withr::local_tempfile(lines = markdown_table(columns, c("l", "r")))
  made <- withr::local_tempfile()
  rmarkdown::pandoc_convert(markdown, "html", "markdown", made)
  expect_match(read_text(made), "<col width=\"81%")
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
