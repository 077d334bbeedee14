#' Extract layers for a whole data set
#'
#' Runs `x` through the model in eval mode and returns the chosen layers for every row, in input
#' order. Apart from rounding, each row's values are the same as if it had been run alone, and the
#' model is left as it was.
#'
#' @section Pools:
#' | `pool` | Takes | Gives |
#' |---|---|---|
#' | `"spatial_mean"`, `"spatial_max"` | maps with their channels second | `[row, channel]` |
#' | `"patch_mean"` | a picture's maps or patches, without class tokens | `[row, unit]` |
#' | `"token_mean"`, `"token_max"` | a text's or sound's tokens, without padding | `[row, unit]` |
#' | `"first_token"`, `"last_token"` | one of those tokens | `[row, unit]` |
#' | `"word_mean"` | the tokens of each word of [token_table()] | `[row, word, feature]` |
#' | `"word_first"`, `"word_last"` | one of those tokens | `[row, word, feature]` |
#' | `"flatten"` | everything, with the last dimension varying fastest | `[row, value]` |
#' | [pool_grid()] | a picture's maps or patches, in a few cells | `[row, value]` |
#' | [pool_random()] | everything, projected at random | `[row, value]` |
#'
#' For [as_words()], the pools by word give `[word, feature]` in the order of your table, for texts
#' of any length. With that input, they cannot be mixed with other pools.
#'
#' `"patch_mean"` suits any vision model. When the parts of an attention are pooled, they also keep
#' their head axis. A value that is already `[row, unit]` is returned unchanged, and a pool that
#' does not fit the [axes()] gives a warning.
#'
#' If `pool` is a function, it gets a Python tensor with the rows first, and returns a tensor or an
#' array. **Tensors index from 0, also inside an R function**: `function(x) x[, 0]` takes the first
#' token, and `function(x) x$mean(1L)` averages over the second dimension. To count from 1, convert
#' first: `function(x) to_array(x)[, 1, ]`. The function sees no padding, except as `NA` in a
#' [Recorder()].
#'
#' @section Inputs:
#' [as_images()] says how pictures, sounds and folders are read. Sentences are batched by length and
#' cut to the model's limit, with one warning. An empty sentence consists only of the model's
#' special tokens.
#'
#' A data loader's items are taken in the data set's order, even if the loader shuffles or drops
#' some; for a subset sampler, in the order of its indices. Its transforms still apply, so the
#' random crops and flips of a training loader end up in the features, and make them depend on
#' `batch_size`. For a Learner, pass the items instead, which are prepared as for validation.
#'
#' Padding is read from the input: from an argument named `attention_mask` or torch's
#' `*_key_padding_mask`, or from a packed sequence. A layer that flattens rows and tokens into one
#' axis, or has its tokens first, comes back as `[row, token, ...]`. Tokens that the model adds
#' itself, such as a learned prompt, are kept and pooled with the others.
#'
#' @section Stores:
#' With `path`, rows go to a folder of Parquet files in constant memory; read it with
#' [read_activations()]. If a run is interrupted, the same call resumes it. Workers that share the
#' folder can each write one `shard`; `vignette("features")` shows how.
#'
#' A run cannot continue a store if it would give different values: that is, if it has a different
#' model, input, preprocessing, set of layers or edits, or does not reproduce a few of the stored
#' rows. Input files are checked only for the parts already written. So if a damaged file has
#' stopped a run, mend or replace the file and repeat the call. Repeating the call also fills in
#' rows that were skipped.
#'
#' @inheritParams run_model
#' @inheritParams hook_outputs
#' @param pool How to shrink each row: one of those under Pools, or a function. For a different pool
#'   in each layer, give a list or vector named by address or glob.
#' @param batch_size Rows per forward pass.
#' @param what `"output"` or `"input"`.
#' @param path A folder to write to, instead of returning the rows.
#' @param shard `c(i, n)`: write the `i`th of `n` shares of the store. Under `torchrun` the default
#'   is this process's share.
#' @param progress Whether to show a progress bar. It is never shown while knitting.
#' @param element Which part of a nested value to take, by name or position, or a list of those to
#'   go deeper. By default its first tensor. Name it by layer to give one per layer.
#' @param batch_dim The dimension that holds the rows, for layers where that cannot be found
#'   out. Name it by layer to give one per layer.
#' @param max_bytes The largest result allowed, in bytes. A larger result is refused by the time the
#'   first batch has run. By default, a quarter of the memory of the machine or container, as R's
#'   doubles take twice as much again.
#' @param stop_early If `TRUE`, each forward pass stops after the last layer call that you asked
#'   for, provided that a trial on two rows shows that the model does not branch on any tensor's
#'   values. Use `FALSE` for a model whose calls depend on something else, such as a counter. Passes
#'   run to their end while your own hooks watch the model.
#' @param on_error With `"skip"`, a picture or sound file that is missing or cannot be read gives a
#'   row of `NA`, and there is one warning. The attribute `skipped` of the result, also when read
#'   from a store, is a table of those rows with the reasons.
#' @returns A named list of arrays as from [activations()], with the input's row names. Unpooled
#'   sequences of unequal length are padded with `NA`. With `path`, that path, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' sentences <- c(cat = "A cat sleeps.", dog = "The dog is asleep.", tax = "Taxes are due in May.")
#' features <- extract_activations(model, sentences, "encoder", pool = "token_mean")
#' cor(t(features$encoder))
#' @export
extract_activations <- function(model, x, layers = NULL, pool = NULL, batch_size = 32,
                                what = "output", path = NULL, shard = NULL,
                                progress = interactive(), element = NULL, batch_dim = NULL,
                                max_bytes = NULL, stop_early = TRUE, on_error = "stop") {
  if (!is.null(shard)) {
    ok <- is_whole(shard, 1) && length(shard) == 2
    check_that(ok, "c(i, n), from 1", shard, "shard", environment())
    shard <- as.list(as.integer(shard - c(1, 0)))
  }
  found <- call_python(
    "extract_activations",
    model = as_model(model), x = as_input(x, model), layers = as_strings(layers),
    pool = per_layer(pool, as_pool), batch_size = as_count(batch_size), what = as_string(what),
    path = as_path(path, null = TRUE), shard = shard, progress = as_progress(progress),
    element = per_layer(element, as_element), batch_dim = per_layer(batch_dim, as_index),
    max_bytes = as_bytes(max_bytes), stop_early = as_flag(stop_early),
    row_names = input_row_names(x), on_error = as_string(on_error)
  )
  if (!is.null(path)) {
    return(invisible(path))
  }
  `attr<-`(as_activations(found), "made_by", call_python("model_name", model = as_model(model)))
}

as_progress <- function(progress, call = rlang::caller_env()) {
  as_flag(progress, call = call) && !isTRUE(getOption("knitr.in.progress"))
}

#' Read and write activation stores
#'
#' A store is a folder of Parquet files with a small manifest, as written by
#' [extract_activations()] with `path`. `arrow::open_dataset(path)` reads it without Python: the
#' column `.row` numbers the rows from 1, `.name` has their names, and each layer is a list column
#' in which the last dimension varies fastest. [axes()] and [token_table()] take its path.
#'
#' Only the files and columns that hold the wanted rows and layers are read. Asking for rows that
#' an unfinished store lacks is an error that lists them.
#'
#' @param path The store's folder.
#' @param layers Addresses or globs of the layers to read. By default, all.
#' @param rows The rows to read, in the order wanted. By default, all.
#' @param x A named list of arrays with the same number of rows. `NA` is kept.
#' @inheritParams extract_activations
#' @returns `read_activations()` returns a named list of arrays as from [activations()].
#'   `write_activations()` returns `path`, invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' path <- tempfile()
#' write_activations(list(cars = as.matrix(mtcars)), path)
#' read_activations(path, rows = c(3, 1))$cars
#' unlink(path, recursive = TRUE)
#' @export
read_activations <- function(path, layers = NULL, rows = NULL, max_bytes = NULL) {
  found <- call_python(
    "read_activations",
    path = as_path(path), layers = as_strings(layers), rows = as_indices(rows),
    max_bytes = as_bytes(max_bytes)
  )
  as_activations(found)
}

#' @rdname read_activations
#' @export
write_activations <- function(x, path) {
  call <- environment()
  ok <- is.list(x) && !is.data.frame(x) && length(x) > 0 && rlang::is_dictionaryish(x)
  check_that(ok, "a list of arrays with distinct names", x, "x", call)
  arrays <- Map(
    function(values, name) as_numbers(values, paste0("x$", name), call, allow = "NA"),
    unclass(x), names(x)
  )
  call_python(
    "write_activations",
    x = as_labelled(arrays, labels_for_python(x)), path = as_path(path),
    row_names = input_row_names(x[[1]])
  )
  invisible(path)
}
