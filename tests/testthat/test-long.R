long <- function(x) tibble::as_tibble(x, long = TRUE)

texts <- c(cat = "Unhappily, cats nap.", hi = "Hi there")
block <- "transformer.h.1"

test_that("activations of texts have a labelled line for each number, and none for padding", {
  found <- extract_activations(gpt2(), texts, block)
  lines <- long(found)
  expect_named(lines, c("layer", "row", "name", "position", "token", "word", "feature", "value"))
  expect_identical(nrow(lines), nrow(token_table(found)) * 768L)
  expect_identical(lines$value, found[[1]][cbind(lines$row, lines$position, lines$feature)])
  first <- lines[lines$feature == 1, ]
  expect_identical(first$token, token_table(found)$token)
  expect_identical(unique(first$word), c("Unhappily,", "cats", "nap.", "Hi", "there"))
  expect_identical(tibble::as_tibble(found)[[block]], found[[block]])
})

test_that("words are named in pooled results, also those of a table", {
  lines <- long(extract_activations(gpt2(), texts, block, "word_mean"))
  expect_identical(lines$word[lines$feature == 1], c("Unhappily,", "cats", "nap.", "Hi", "there"))
  words <- as_words(c("Un\u00e9", "\U0001F600", "New York"), by = c("a", "a", "b"))
  found <- extract_activations(gpt2(), words, block, "word_mean")
  lines <- subset(long(found[3:1, ]), feature == 1)
  expect_identical(lines$word, c("New York", "\U0001F600", "Un\u00e9"))
  expect_identical(lines$text_id, c("b", "a", "a"))
})

test_that("attributions have their tokens, words, columns and dimnames", {
  found <- attribution(gpt2(), texts, " a", "gradient_x_input")
  expect_identical(long(found)$token, token_table(found)$token)
  expect_identical(long(found)$value, t(found)[!is.na(t(found))])
  by_word <- long(attribution(gpt2(), texts, " a", "gradient_x_input", by = "word"))
  expect_identical(by_word$word, c("Unhappily,", "cats", "nap.", "Hi", "there"))

  table <- long(attribution(linear(t(1:4)), iris[1:2, 1:4], method = "gradient"))
  expect_identical(table$feature_name, rep(names(iris)[1:4], 2))
  expect_equal(table$value, rep(1:4, 2))
  nn <- use_python()$nn
  x <- array(1, c(1, 2, 2), list(trial = "t1", site = c("Cz", "Pz"), time = NULL))
  lines <- long(attribution(nn$Sequential(nn$Flatten(), linear(t(1:4))), x, method = "gradient"))
  expect_equal(
    do.call(paste, lines[c("name", "site_name", "time", "value")]),
    c("t1 Cz 1 1", "t1 Cz 2 2", "t1 Pz 1 3", "t1 Pz 2 4")
  )
})

test_that("a text with fewer words than another of its length is padded", {
  for (method in c("gradient_x_input", "occlusion", "shapley")) {
    found <- attribution(gpt2(), c("Dogs bark", "The cat sat"), " a", method, by = "word")
    expect_identical(long(found)$word, c("Dogs", "bark", "The", "cat", "sat"))
  }
})

test_that("each Shapley value has its own standard error", {
  nn <- use_python()$nn
  model <- nn$Sequential(linear(matrix(sin(1:36), 3)), nn$Tanh())
  found <- attribution(model, matrix(cos(1:36), 3), 1, "shapley", baseline = 0)
  lines <- long(found)
  expect_gt(stats::sd(lines$se), 0)
  expect_identical(lines$se, attr(found, "se")[cbind(lines$row, lines$feature)])
})

test_that("heads get no label that two blocks would share", {
  maps <- attention_maps(gpt2(), texts)[1:2]
  named <- function(names) {
    long(structure(maps, names = names, axes = stats::setNames(axes(maps), names), sides = NULL))
  }
  expect_identical(range(named(c("h.0", "h.1:pattern#2"))$label), c("L0H0", "L1H9"))
  expect_false("label" %in% names(named(c("stages.0.0", "stages.0.1"))))
  expect_false("label" %in% names(named(c("vision.0", "text.0"))))
})

test_that("attention has its heads' labels and the tokens of both sides", {
  maps <- attention_maps(gpt2(), texts, block)
  lines <- subset(long(maps[2, ]), head == 3)
  expect_identical(lines$label, rep("L1H2", 4))
  expect_identical(paste0(lines$query_token, lines$key_token)[2:3], c("Hi there", " thereHi"))
  expect_identical(lines$value, c(t(maps[[1]][2, 3, 1:2, 1:2])))
  rolled <- long(attention_rollout(maps))
  expect_identical(subset(rolled, row == 2)$key_token[1:2], c("Hi", " there"))
})

test_that("a decoder's positions do not get the encoder's tokens", {
  use_python()
  t5 <- load_model("google-t5/t5-small", pretrained = FALSE, num_layers = 1L, d_model = 8L)
  x <- as_texts("Good day", decoder = "Guten Tag")
  expect_false("token" %in% names(long(extract_activations(t5, x, "decoder.final_layer_norm"))))
  output <- long(run_model(t5, x))
  expect_true(all(is.na(output$token[output$layer == "logits"])))
  expect_false(anyNA(output$token[output$layer == "encoder_last_hidden_state"]))
  expect_false("label" %in% names(long(attention_maps(t5, x))))
})

test_that("distances, scores, inputs, outputs and class maps are labelled too", {
  use_python()
  lines <- long(rdm(cbind(c(a = 0, b = 1, c = 5)), "euclidean"))
  expect_identical(paste(lines$name1, lines$name2), c("a b", "a c", "b c"))
  expect_equal(lines$value, c(1, 5, 4))
  expect_named(long(score_rows(gpt2(), texts)), c("row", "name", "target", "label", "value"))
  given <- model_input(gpt2(), texts)
  expect_equal(subset(long(given), input == "input_ids")$value, token_table(given)$id)
  output <- long(run_model(minilm(), texts))
  expect_identical(unique(output$token[output$row == 2]), c("[CLS]", "hi", "there", "[SEP]", NA))
  expect_named(long(grad_cam(resnet(), photos()[1])), c("row", "name", "height", "width", "value"))
})

test_that("rows are taken from every layer, with their tokens", {
  found <- extract_activations(gpt2(), texts, c(block, "transformer.ln_f"))
  reversed <- extract_activations(gpt2(), texts[2:1], names(found))
  expect_equal(found[2:1, ], reversed, tolerance = 1e-4)
  expect_identical(found[c("hi", "hi"), ], found[c(2, 2), ])
  expect_identical(found[-1, block], found[block][c(FALSE, TRUE), ])
  expect_identical(token_table(found["hi", ])$row, c(1L, 1L))
  expect_identical(found[, 2], found[2])
  expect_identical(nrow(long(found[integer(), ])), 0L)
  expect_error(found["dog", ], "No row is named 'dog'")
  expect_error(found["hi"], "For rows")
  expect_error(found[factor("transformer.ln_f")], "no factor")
  expect_error(found[3, ], "rows from 1 to 2")
  expect_error(found[c(TRUE, NA), ], "without NA")
})

test_that("a snapshot's list has its labels", {
  expect_named(as.list(Snapshot(start = linear(1), linear(2))), c("start", ""))
})
