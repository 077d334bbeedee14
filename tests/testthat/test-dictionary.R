test_that("a dictionary is plain data, whose features are an address that counts from 1", {
  model <- flower_model()
  hidden <- extract_activations(model, iris[1:4], "1")
  dictionary <- fit_dictionary(hidden, "1", 9, k = 2, epochs = 60)
  expect_equal(lapply(dictionary[1:2], dim), list(encoder = c(6, 9), decoder = c(9, 6)))
  expect_output(print(dictionary), "9 features \\(top 2\\), width 6.*variance explained")
  folder <- write_dictionary(unserialize(serialize(dictionary, NULL)), withr::local_tempdir())
  expect_equal(read_dictionary(folder), dictionary)

  scores <- sweep(hidden[["1"]] %*% dictionary$encoder, 2, dictionary$encoder_bias, "+")
  expected <- pmax(scores, 0) * (t(apply(-scores, 1, rank)) <= 2)
  local_hooks(hook_dictionary(model, "1", dictionary))
  expect_equal(extract_activations(model, iris[1:4], "1:features")[[1]], expected, tolerance = 1e-4)
  unit <- which.max(colSums(expected))
  top <- top_rows(hidden, "1", unit, 1, dictionary = dictionary)
  expect_equal(c(top$unit, top$row), c(unit, which.max(expected[, unit])))
  local_hooks(hook_ablate(model, "1:features", unit))
  without <- hidden[["1"]] - expected[, unit] %o% dictionary$decoder[unit, ]
  expect_equal(extract_activations(model, iris[1:4], "1")[[1]], without, tolerance = 1e-4)
})

test_that("a dictionary from a folder is checked after it was changed", {
  model <- flower_model()
  dictionary <- read_dictionary(test_path("fixtures", "dictionary-v1"))
  expect_identical(dictionary[c("k", "explained")], list(k = 1L, explained = 0.75))
  dictionary$decoder <- t(dictionary$decoder)
  expect_error(hook_dictionary(model, "1", dictionary), "`decoder` has shape 2x4")
  expect_error(hook_dictionary(model, "1", "folder"), "read_dictionary")
})

test_that("top tokens are drawn in their passages, and peaks on their pictures", {
  layer <- "transformer.h.0.mlp"
  found <- extract_activations(gpt2(), c("A cat sat on a mat.", "Dogs bark."), layer)
  top <- top_rows(found, layer, 1:2, 5, per = "token")
  expect_equal(top$value, found[[1]][cbind(top$row, top$position, top$unit)])
  shown <- autoplot(top[10:6, ])$data
  expect_equal(shown$label[shown$is_listed], trimws(top$token[10:6]))
  expect_equal(shown$value[shown$is_listed], top$value[10:6] / max(abs(top$value[10:6])))

  maps <- extract_activations(resnet(), photos(), "layer4")
  top <- top_rows(maps, "layer4", 1, 3, per = "token")
  expect_equal(top$value, maps[[1]][cbind(top$row, 1, top$height, top$width)])
  expect_equal(unname(attr(top, "peaks")), (cbind(top$height, top$width) - 0.5) / 7)
  expect_match(autoplot(top)$labels$caption, "give `model`")
  expect_no_warning(ggplot2::ggplotGrob(autoplot(top, model = resnet())))
})
