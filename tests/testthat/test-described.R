given <- function(model, x) unname(model_input(model, x)[[1]])

test_that("descriptions are plain data, made and printed without Python", {
  found <- in_new_r(function() {
    library(torchhooks)
    pairs <- as_texts(factor("Who?"), pair = c(a = "Me.", b = "Zoé.", c = "You."), max_length = 9)
    joined <- unserialize(serialize(c(pairs["c"], pairs[-3]), NULL))
    pictures <- as_images(array(0, c(5, 4, 6, 3)), size = c(2, 3))
    c(format(length(pictures)), utils::capture.output(joined[2:3], pictures[1]))
  }, env = no_python)
  expect_identical(gsub(" +", " ", trimws(found)), c(
    "5", "<2 texts> max_length: 9", "name x pair", "1 a Who? Me.", "2 b Who? Zoé.",
    "<1 image> size: 2, 3", "x", "1 4x6x3"
  ))
})

test_that("what R does to vectors keeps the pairs and the settings", {
  x <- as_texts("Who?", pair = c(a = "Me.", b = "You."), max_length = 9)
  changed <- x
  changed["a"] <- x[[2]]
  expect_identical(attr(changed, "by_row")$pair, c("You.", "You."))
  expect_identical(unique(rep(x, 2)), x)
  expect_identical(do.call(c, unname(lapply(x, identity))), x)
  expect_identical(as_texts(x), x)
})

test_that("bad descriptions are refused at once", {
  refused <- function(code, message) expect_error(code, message, class = "torchhooks_error")
  refused(as_images("a.png", mean = 124), "`mean` must be one or three numbers from 0 to 1")
  refused(as_images("a.png", size = 1.5), "`size`")
  refused(as_images("a.png", crop = NA), "`crop`")
  refused(as_images(iris), "paths, a folder, or pixels")
  refused(as_images(c("a.png", NA)), "`x\\[2\\]` is NA")
  refused(as_images(structure(matrix(1L), class = "nativeRaster")), "plain arrays")
  refused(as_texts(c("a", "b", "c"), c("d", "e")), "`pair` must be one text, or one for each")
  refused(as_texts(1:3), "a character vector")
  refused(as_texts(iris), "two columns")
  refused(as_sounds(list(1:3 / 3)), "`rate`")
  refused(as_sounds(matrix(0, 2, 9), 8000), "a list with the samples")
  refused(as_texts("a")[2], "rows that the input has")
  refused(c(as_texts("a"), as_images("a")), "one kind")
})

test_that("pixels that png and jpeg read equal their files", {
  skip_if_not_installed("png")
  skip_if_not_installed("jpeg")
  cat <- png::readPNG(photos()[["cat"]])
  pixels <- list(cat = cat, rocket = jpeg::readJPEG(photos()[["rocket"]]))
  expected <- run_model(resnet(), photos()[c("cat", "rocket")])
  expect_equal(run_model(resnet(), as_images(pixels)), expected, tolerance = 1e-3)
  whole <- array(as.integer(round(cat * 255)), c(1, dim(cat)), list("cat"))
  expect_identical(given(resnet(), as_images(whole)), given(resnet(), photos()[["cat"]]))
  expect_identical(rownames(run_model(resnet(), as_images(whole))), "cat")
  expect_error(run_model(resnet(), as_images(aperm(cat))[1]), "channels come first")
})

test_that("a folder names its rows, and unnamed paths name themselves", {
  folder <- withr::local_tempdir()
  dir.create(file.path(folder, "thé"))
  file.copy(photos(), file.path(folder, c("thé/cat.png", "b.png", "a.jpg")))
  writeLines("no picture", file.path(folder, "notes.txt"))
  expected <- run_model(resnet(), photos()[3:1])
  rownames(expected) <- c("a.jpg", "b.png", "thé/cat.png")
  expect_equal(run_model(resnet(), folder), expected)
  expect_equal(run_model(resnet(), as_images(folder)[3:2]), expected[3:2, ], tolerance = 1e-5)
  path <- unname(photos()[1])
  expect_identical(rownames(grad_cam(resnet(), as_images(path, crop = FALSE), "layer4")), path)
  expect_identical(layer_info(resnet(), as_images(path, 64))$input_shape[[1]], c(1L, 3L, 64L, 64L))
})

test_that("the class maps of unequal pictures can be drawn", {
  nn <- use_python()$nn
  model <- nn$Sequential(nn$Conv2d(3L, 2L, 1L), nn$AdaptiveAvgPool2d(1L), nn$Flatten())
  x <- as_images(list(matrix(0:5 / 5, 2), matrix(0:5 / 5, 3)))
  expect_identical(nrow(autoplot(grad_cam(model, x, "0"))$data), 12L)
})

test_that("a table of pairs goes in as it is", {
  table <- data.frame(a = c("A cat.", "Été"), b = c("A dog barks.", "No"), row.names = c("p", "q"))
  found <- model_input(minilm(), as_texts(table))
  expect_named(found, c("input_ids", "attention_mask", "token_type_ids"))
  expect_identical(found$token_type_ids["q", ], c(0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0))
  tokens <- token_table(found)[1:11, ]
  expect_identical(substring(paste(table$a, table$b)[1], tokens$start, tokens$end)[7], "dog")
  direct <- run_model(minilm(), as_texts(table$a, table$b))$pooler_output
  expect_equal(run_model(minilm(), found)$pooler_output, `rownames<-`(direct, c("p", "q")))
  expect_error(run_model(minilm(), table), "as_texts")
})

test_that("sounds go in as vectors, and several inputs as a list", {
  nn <- use_python()$nn
  sounds <- as_sounds(list(long = c(0.1, 0.2, 0.3), short = cbind(0:1, 1:0)), 8)
  expect_equal(
    run_model(nn$Identity(), sounds), rbind(long = c(0.1, 0.2, 0.3), short = c(0.5, 0.5, NA)),
    tolerance = 1e-6
  )
  x <- list(input1 = as_images(matrix(1, 1, 1)), input2 = as_images(matrix(0.2, 1, 1)))
  expect_equal(c(run_model(nn$PairwiseDistance(), stats::setNames(x, c("x1", "x2")))), rep(0.8, 3),
    tolerance = 1e-5
  )
  expect_error(run_model(nn$PairwiseDistance(), x), "no argument 'input1'")
})

test_that("a detector gives a named member for each picture", {
  use_python()
  detection <- reticulate::import("torchvision.models.detection")
  model <- detection$fasterrcnn_mobilenet_v3_large_320_fpn(
    weights_backbone = NULL, min_size = 64L, max_size = 128L, num_classes = 3L
  )
  found <- run_model(model, photos()[2:3])
  expect_named(found, c("coffee", "rocket"))
  expect_named(found$rocket, c("boxes", "labels", "scores"))
  expect_length(run_model(model, list(array(0.5, c(3, 64, 64)), array(0.5, c(3, 48, 80)))), 2)
})

test_that("model_input() prints its steps, and plots after being saved", {
  found <- unserialize(serialize(model_input(resnet(), photos()), NULL))
  expect_output(print(found), "Crop: picture 1 keeps 63% of its width.*\\$x  3x3x224x224")
  boxes <- ggplot2::layer_data(autoplot(found, row = 1), 3)
  expect_equal(boxes$xmax - boxes$xmin, 0.634, tolerance = 0.01)
  tokens <- autoplot(model_input(minilm(), c("A cat.", "No")))
  expect_identical(ggplot2::layer_data(tokens, 2)$label[1:3], c("[CLS]", "a", "cat"))
  identity <- use_python()$nn$Identity()
  wave <- autoplot(model_input(identity, as_sounds(c(0, -0.5, 1, 0), 2)))
  expect_equal(ggplot2::layer_data(wave)$ymax, c(0, -0.5, 1, 0))
  expect_identical(autoplot(model_input(identity, matrix(1:6, 2)))$data$value, as.double(1:6))
})

test_that("integer64 is read as its numbers, also before bit64 is loaded", {
  use_python()
  skip_if_not_installed("bit64")
  column <- bit64::as.integer64(c(5, 7))
  found <- in_new_r(function(table) {
    lapply(list(table, table$a), function(x) c(torchhooks::to_array(torchhooks::to_tensor(x))))
  }, data.frame(a = column, b = 1:2))
  expect_identical(found, list(c(5, 7, 1, 2), c(5, 7)))
})

test_that("a printed model says its precision, and a seed repeats random weights", {
  expect_output(print(resnet()), "<ResNet> 11,689,512 parameters in float32, on cpu")
  draw <- function() to_array(load_model("test_resnet", pretrained = FALSE)$fc$bias)
  withr::local_preserve_seed()
  set_seed(4)
  first <- list(draw(), draw(), stats::runif(1))
  set_seed(4)
  expect_identical(list(draw(), draw(), stats::runif(1)), first)
  expect_false(identical(first[[1]], first[[2]]))
})

test_that("a class written in R can inherit from fastai's Module", {
  nn <- use_python()$nn
  make <- reticulate::PyClass(
    "Net",
    list(
      `__init__` = function(self) {
        self$layer <- linear(2)
        NULL
      },
      forward = function(self, x) self$layer(x)
    ),
    reticulate::import("fastai.torch_core")$Module
  )
  expect_identical(run_model(make(), matrix(3)), matrix(6))
})

test_that("the hub's packages are asked for together, with their floors, before Python starts", {
  found <- in_new_r(function() {
    reticulate::py_require("Pillow")
    try(torchhooks::load_model("any/model"), silent = TRUE)
    reticulate::py_require()$packages
  }, env = no_python)
  expect_contains(found, c("transformers>=4.57", "torchvision>=0.21", "timm>=1.0.21", "Pillow"))
  expect_false(any(grepl("^pillow|^soxr", found)))
})
