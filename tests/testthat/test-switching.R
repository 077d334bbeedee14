# The code in the right-hand column of one table of vignette("switching").
recipes <- function(tool) {
  files <- c(
    testthat::test_path("../../vignettes/switching.Rmd"),
    system.file("doc", "switching.Rmd", package = "torchhooks")
  )
  lines <- readLines(files[file.exists(files)][[1]], encoding = "UTF-8")
  section <- cumsum(startsWith(lines, "## "))
  lines <- lines[section == section[lines == paste("##", tool)] & startsWith(lines, "| ")][-1]
  ours <- sub(".* \\| (.*) \\|$", "\\1", lines)
  code <- regmatches(ours, gregexpr("`[^`]+`", ours))
  testthat::expect_true(all(lengths(code) > 0))
  gsub("`", "", unlist(code))
}

# A recipe that gives addresses is run by extracting those.
expect_recipes_run <- function(tool, ...) {
  given <- list2env(list(...), parent = parent.frame())
  for (recipe in recipes(tool)) {
    value <- suppressWarnings(eval(str2lang(recipe), given), classes = "torchhooks_warning")
    if (is.character(value) && all(startsWith(value, "transformer."))) {
      value <- extract_activations(given$model, given$text, value)
    }
    testthat::expect_true(is_python(value) || length(value) > 0, label = recipe)
  }
}

test_that("the recipes for users of TransformerLens run", {
  use_python()
  expect_recipes_run(
    "TransformerLens",
    model = small_gpt2(), text = "Mary saw John", clean = "Mary saw", corrupt = "John saw",
    layers = "transformer.h.*", layer = "transformer.h.1", fn = function(value) value * 2,
    target = " Mary"
  )
})

test_that("the recipes for users of captum run", {
  nn <- use_python()$nn
  expect_recipes_run(
    "captum",
    model = nn$Sequential(nn$Conv2d(3L, 2L, 3L), nn$Tanh(), nn$Flatten(), nn$Linear(72L, 2L)),
    x = array(sin(1:384), c(2, 3, 8, 8)), layer = "1", regions = matrix(rep(1:4, each = 16), 8),
    text_model = small_gpt2(), texts = "A cat"
  )
})

test_that("the recipes for users of thingsvision run", {
  folder <- withr::local_tempdir()
  file.copy(photos(), folder)
  features <- matrix(sin(1:60), 12)
  expect_recipes_run(
    "thingsvision",
    model = resnet(), folder = folder, layers = "layer4", store = withr::local_tempdir(),
    features = features, a = features, b = features^2
  )
})

test_that("the recipes for users of rsatoolbox and himalaya run", {
  use_python()
  withr::local_seed(1)
  noise <- function(rows) matrix(rnorm(rows * 5), rows)
  features <- list(early = noise(24), late = noise(24))
  subjects <- replicate(4, dist(features$late + noise(24)), simplify = FALSE)
  expect_recipes_run(
    "rsatoolbox",
    trials = noise(24), stimulus = rep(1:6, 4), run = rep(1:4, each = 6), features = features,
    subjects = subjects, result = compare_subjects(features, subjects, bootstrap = 50)
  )
  voxels <- features$late + noise(24)
  expect_recipes_run(
    "himalaya",
    features = features, voxels = voxels, run = rep(1:6, 4), is_test = 1:24 > 18,
    probes = probe_layers(features, voxels, keep = TRUE), new = list(late = noise(2))
  )
})

test_that("the recipes for users of SAELens run", {
  model <- small_gpt2()
  texts <- paste(month.name, "is a month, and", state.name[1:12], "is a state with a long name.")
  activations <- extract_activations(model, texts, "transformer.h.1")
  withr::defer(remove_hooks(model))
  expect_recipes_run(
    "SAELens",
    model = model, texts = texts, layer = "transformer.h.1", activations = activations,
    dictionary = suppressWarnings(fit_dictionary(activations, "transformer.h.1", 32, 4)),
    folder = file.path(withr::local_tempdir(), "dictionary")
  )
})

test_that("the recipes for users of pangoling run", {
  use_python()
  expect_recipes_run(
    "pangoling",
    model = small_gpt2(), bert = load_model("google-bert/bert-base-uncased"),
    word = c("A", "cat"), sentence = c(1, 1), texts = "A cat", context = "A", contexts = "A",
    targets = "cat"
  )
})
