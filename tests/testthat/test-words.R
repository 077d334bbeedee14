corpus <- data.frame(
  word = c("The", "Zo\u00e9", "old man", "laughed", "boats", ".", "."),
  text = c(10, 2, 10, 2, 10, 2, 10)
)
texts <- c("10" = "The old man boats.", "2" = "Zo\u00e9 laughed.")
words <- as_words(corpus$word, corpus$text, space = corpus$word != ".")
block <- "transformer.h.1"

test_that("a table as it was read is a clean one, and keeps its texts when it is cut", {
  read <- utils::read.csv(
    text = "word,text,space\nIn,100000,1\n1984,100000,1\nNA,2,0", stringsAsFactors = TRUE
  )
  found <- as_words(read$word, as.double(read$text), read$space)
  expect_identical(found, as_words(c("In", "1984", NA), c("100000", "100000", "2"), 1:3 < 3))
  expect_identical(attr(words[c(2, 4)], "by_row"), list(by = c("2", "2"), space = c(TRUE, TRUE)))
  listed <- as_words(list(a = c("x", "y"), factor("z")))
  expect_identical(listed, as_words(c("x", "y", "z"), c("a", "a", "2")))
  expect_identical(as_words(list("x", "y")), as_words(c("x", "y"), 1:2))
  expect_identical(attr(as_words(1:2, data.frame("s", 1:2)), "by_row")$by, c("s/1", "s/2"))
  expect_identical(replace(listed, 2, "Ann"), as_words(c("x", "Ann", "z"), c("a", "a", "2")))
  expect_output(print(words), "<7 words>  start_token: TRUE.*old man")
})

test_that("bad words and chats are refused without Python", {
  expect_error(as_words(corpus), "one column", class = "torchhooks_error")
  expect_error(as_words(c("a", "b"), c(1, NA)), "`by` is missing for word 2")
  expect_error(as_words(c("a", "b"), 1:3), "each of the 2 words")
  expect_error(as_words("a", space = "no"), "TRUE or FALSE")
  expect_error(as_words(list("a"), by = 1), "words of each text")
  expect_error(as_texts("a", decoder = words), "whole texts")
  expect_error(as_chat(data.frame(role = "user", text = "a")), "`role` and `content`")
  expect_error(as_chat(c("a", "b"), reply = c("c", "d", "e")), "each of the 3 rows")
  expect_error(as_chat("a", reply = NA_character_), "is NA")
})

test_that("surprisal and features come back in the table's order", {
  use_python()
  model <- gpt2()
  found <- surprisal(model, words)
  expect_identical(found$word, corpus$word)
  expect_identical(found$name, as.character(corpus$text))
  expect_identical(found$position, c(1L, 1L, 2L, 2L, 3L, 3L, 4L))
  totals <- surprisal(model, texts, by = "text")
  expect_named(totals, c("row", "name", "text", "surprisal", "tokens"))
  expect_equal(c(rowsum(found$surprisal, found$row)), totals$surprisal, tolerance = 1e-5)
  expect_s3_class(ggplot2::ggplot_build(autoplot(totals))$plot, "ggplot")

  features <- extract_activations(model, words, block, "word_last")
  whole <- extract_activations(model, paste0("<|endoftext|>", texts), block, "last_token")
  expect_equal(features[[block]][7:6, ], whole[[block]], tolerance = 1e-4)
  tokens <- token_table(features)
  joined <- tapply(tokens$token, tokens$word, paste, collapse = "")
  expect_identical(trimws(as.vector(joined)), corpus$word)
  expect_identical(tokens$text_id, as.character(corpus$text)[tokens$row])
})

test_that("the input's start token applies unless surprisal() has its own", {
  use_python()
  bare <- as_words(c("A", "cat"), start_token = FALSE)
  expect_identical(is.na(surprisal(gpt2(), bare)$surprisal), c(TRUE, FALSE))
  expect_false(anyNA(surprisal(gpt2(), bare, start_token = TRUE)$surprisal))
})

test_that("a missing word is NA, and texts stay in one fold after a trip through R", {
  use_python()
  table <- data.frame(word = rep(c("cat", "dog", "ran", "sat"), 9), text = paste0("s", 1:9))
  table$word[[36]] <- NA
  gappy <- as_words(table$word, table$text)
  expect_warning(
    features <- extract_activations(gpt2(), gappy, "transformer.wte", "word_mean"), "in row 36"
  )
  expect_identical(unique(features[[1]][36, ]), NA_real_)
  expect_output(print(features), "Missing words: 1")
  path <- write_activations(features, withr::local_tempdir())
  expect_identical(token_table(path), token_table(features))
  for (x in list(features, path)) {
    is_noun <- table$word %in% c("cat", "dog")
    expect_warning(probes <- probe_layers(x, is_noun, folds = 3), "1 missing word")
    expect_equal(probes$score, 1)
    expect_identical(nrow(unique(data.frame(table$text, attr(probes, "fold"))[-36, ])), 9L)
    expect_warning(top <- top_rows(x, "transformer.wte", 1, n = 1), "1 missing word")
    expect_identical(top$token, table$word[top$row])
  }
})

test_that("chats keep their replies, and their tokens have roles", {
  turns <- data.frame(role = c("user", "assistant", "user"), content = c("Hi.", "Yo", "Eh?"))
  turns$role <- factor(turns$role)
  chats <- as_chat(turns, "Be brief.", c(one = "It was great.", other = "Blue."))
  expect_identical(chats["other"], as_chat(list(other = turns), "Be brief.", "Blue."))
  named <- as_chat(c(a = "1", b = "2"), reply = c(b = "two", a = "one"))
  expect_identical(attr(named, "by_row")$reply, c("one", "two"))
  expect_output(print(chats), "<2 chats>.*Hi. / Yo / Eh\\?")
  use_python()
  model <- load_model("HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers = 1L)
  found <- surprisal(model, chats, by = "text")
  expect_identical(found$text, c("It was great.", "Blue."))
  expect_identical(found$name, c("one", "other"))
  expect_output(print(found), "the replies")
  features <- extract_activations(model, chats[1], "model.norm")
  roles <- rle(stats::na.omit(token_table(features)$role)[TRUE])$values
  expect_identical(roles, c("system", "user", "assistant", "user", "assistant"))
  path <- write_activations(features, withr::local_tempdir())
  expect_identical(token_table(path), token_table(features))
  expect_error(run_model(gpt2(), chats), "distilgpt2\\) has no chat template")
})
