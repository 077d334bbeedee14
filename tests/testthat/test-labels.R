texts <- c(cat = "A cat purrs.", "caf\u00e9" = "Caf\u00e9s!", long = "Taxes are due in early May.")

test_that("row names, axes and tokens reach every result", {
  model <- minilm()
  hooks <- hook_outputs(model, layers = "embeddings")
  recorder <- Recorder(model, "embeddings")
  output <- with_hooks(list(hooks, recorder), run_model(model, texts))
  path <- withr::local_tempdir()
  extract_activations(model, texts, "embeddings", path = path)
  total <- function(output) output$pooler_output$sum(1L)
  results <- list(
    extract_activations(model, texts, "embeddings"), activations(hooks), activations(recorder),
    read_activations(path), layer_gradients(model, texts, "embeddings", total)
  )
  for (result in results) {
    expect_identical(rownames(result$embeddings), names(texts))
  }
  for (result in c(results, list(hooks, recorder, path, results[[1]]["embeddings"]))) {
    expect_identical(axes(result), list(embeddings = c("row", "token", "feature")))
    expect_identical(token_table(result), token_table(output))
  }
  expect_identical(rownames(output$pooler_output), names(texts))
  expect_identical(axes(output)[["(model)"]]$pooler_output, c("row", "feature"))
  norms <- per_sample_norms(model, texts, NULL, function(output, y) total(output), "pooler")
  expect_identical(token_table(norms), token_table(output))
  expect_false(any(grepl("attr", utils::capture.output(norms))))
  expect_true(all.equal(norms, norms[, ]))
})

test_that("the token table counts from 1, as substr() does", {
  table <- token_table(extract_activations(minilm(), texts, "encoder", "token_mean"))
  expect_named(table, c("row", "position", "token", "id", "word", "start", "end", "name"))
  cafe <- table[table$row == 2, ]
  expect_identical(cafe$token, c("[CLS]", "cafes", "!", "[SEP]"))
  expect_identical(cafe$position, 1:4)
  expect_identical(cafe$word, c(NA, 1L, 1L, NA))
  expect_identical(cafe$id[[1]], 101L)
  expect_identical(substring(texts[[2]], cafe$start, cafe$end), c(NA, "Caf\u00e9s", "!", NA))
})

test_that("a written store keeps the labels, and arrow still reads it", {
  found <- extract_activations(minilm(), texts, "encoder")
  path <- withr::local_tempdir()
  write_activations(found, path)
  expect_identical(read_activations(path), found)
  expect_identical(nrow(as.data.frame(arrow::open_dataset(path))), 3L)
  tokens <- arrow::read_parquet(list.files(path, "^_tokens", full.names = TRUE))
  expect_equal(tokens[names(token_table(found))[1:7]], token_table(found)[1:7], ignore_attr = TRUE)
})

test_that("names go on the axis that holds the rows, and a recorder joins those of its runs", {
  nn <- use_python()$nn
  model <- nn$LSTM(2L, 3L, batch_first = TRUE)
  x <- array(1, c(2, 2, 2), list(c("a", "b"), NULL, NULL))
  output <- run_model(model, x)
  expect_identical(dimnames(output[[2]][[1]]), list(NULL, c("a", "b"), NULL))

  layer <- linear(2)
  recorder <- Recorder(layer)
  hook <- hook_output(layer)
  with_hooks(list(recorder, hook), for (x in list(cbind(1), rbind(z = 2))) run_model(layer, x))
  expect_identical(activations(recorder)[[1]], cbind(c(2, z = 4)))
  expect_identical(activations(hook), rbind(z = 4))
  expect_warning(run_model(layer, cbind(stats::setNames(1, "caf\xe9"))), "row 1.*caf<e9>")
})

test_that("saved results answer without Python", {
  expect_identical(axes(saved("activations"))[["0"]], c("row", NA, NA, NA))
  expect_error(token_table(saved("activations")), "no tokens", class = "torchhooks_argument_error")
  expect_error(axes(1), "a result")
  newer <- readRDS(test_path("fixtures", "results-v1-labelled.rds"))
  expect_identical(axes(newer$activations), list(encoder = c("row", "token", "feature")))
  expect_identical(token_table(newer$activations), token_table(newer$output))
  expect_identical(token_table(newer$output)$token, c("[CLS]", "w1", "[SEP]", "[CLS]", "[SEP]"))
  expect_output(print(newer$table), "2x1, 2x3")
})
