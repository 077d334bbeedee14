#' Fit a sparse dictionary to a layer
#'
#' A sparse dictionary, or sparse autoencoder, describes each of a layer's vectors as a sum of a few
#' out of many directions. These *features* are often easier to understand than the layer's own
#' units. This function fits the TopK kind, in which at most `k` features fire for one vector.
#'
#' Each token, patch or pixel of a map is one vector. Padding is left out, and so is each row's
#' first token: it is a start token, or else takes that role and has a huge vector. (An array that
#' was taken out of its result no longer says where its tokens are.) A tenth of the rows is held
#' out. A store is read part by part in random order, so it may be larger than memory.
#' Features that stop firing are started anew. [set_seed()] makes the result repeatable.
#'
#' @inheritParams top_rows
#' @param layer The address of one layer. A lone array is called `"x"`.
#' @param features The number of features, usually 4 to 32 times the layer's width.
#' @param k How many features may fire for one vector.
#' @param epochs The number of passes over the vectors.
#' @param device Where to compute, such as `"cuda"`.
#' @param batch_size The number of vectors in a step. By default from 64 to 1,024, growing with the
#'   data and with `features`.
#' @param learning_rate Adam's highest rate, for vectors that are centred and scaled. By default it
#'   falls with the width and with the number of steps.
#' @param dim The axis that holds the vectors, by name or number. By default the channels or the
#'   features.
#' @param progress Whether to show a progress bar.
#' @returns A dictionary: a plain list that `saveRDS()` keeps, with
#'   * `encoder` `[width, feature]` and `encoder_bias`. A vector's features are the positive parts
#'     of `x %*% encoder + encoder_bias`, of which the `k` largest are kept. A JumpReLU dictionary
#'     keeps those above their `threshold` instead, and a standard one keeps all.
#'   * `decoder` `[feature, width]` and `decoder_bias`. The vector is rebuilt as
#'     `features %*% decoder + decoder_bias`. Here each row of `decoder` has length 1.
#'   * `explained`, the share of the held-out variance that is rebuilt, and `dead`, the share of the
#'     features that fire for no vector. They are `NA` in a dictionary from elsewhere.
#'   * `layer`, the name of the layer that it was fitted to.
#' @references Gao et al. (2024). Scaling and evaluating sparse autoencoders. arXiv:2406.04093.
#' @seealso [hook_dictionary()], [top_rows()], [read_dictionary()], `vignette("edits")`
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' atoms <- matrix(rnorm(12 * 8), 12)
#' mixtures <- t(replicate(2000, colSums(atoms[sample(12, 2), ])))
#' fit_dictionary(list(mixtures = mixtures), "mixtures", features = 16, k = 2)
#' @export
fit_dictionary <- function(x, layer, features, k = 32, epochs = 10, device = "cpu",
                           batch_size = NULL, learning_rate = NULL, dim = NULL,
                           progress = interactive()) {
  new_dictionary(call_python(
    "fit_dictionary",
    x = as_representations(x), layer = as_string(layer), features = as_count(features),
    k = as_count(k), epochs = as_count(epochs), device = as_device(device) %||% "cpu",
    batch_size = as_count(batch_size, null = TRUE),
    learning_rate = if (!is.null(learning_rate)) as_number(learning_rate),
    dim = if (!is.null(dim)) as_dimension(dim), progress = as_progress(progress)
  ))
}

#' Read and edit a layer through a sparse dictionary
#'
#' While this hook is on, `"layer:features"` is an address like any other. You can extract it,
#' ablate, patch or steer it, sweep it, and take gradients or attributions there. It has the layer's
#' axes, with the dictionary's features in place of the layer's own features or channels.
#'
#' The rest of the model receives the layer's own value plus the decoded *change* in the features.
#' So the dictionary alone changes nothing, and its reconstruction error is left in place. The
#' dictionary encodes the layer's value after this package's edits of the layer, but before any
#' plain torch hook. A gradient at the features is the gradient with respect to such a change, also
#' for features that do not fire. An [attribution()] there moves only the features to their
#' baseline, so its `baseline_score` keeps the part of the row that the features do not capture.
#'
#' To ablate features, give `dim = "feature"`; in a map they are on the axis `"channel"`. To steer
#' one feature, give a vector that is zero elsewhere. **A text's first token has huge features that
#' mean little**, and it swamps the pools `"token_mean"` and `"token_max"`. [as_words()] puts a
#' start token there, which its pools by word leave out.
#'
#' A dictionary of the wrong width is refused at the first forward pass. There is a warning if the
#' dictionary rebuilds the layer badly, since it was then probably fitted to another layer or model.
#'
#' @inheritParams hook_edit
#' @param layer The address of one layer. With `:input`, the features are those of its input, and
#'   their address is still `"layer:features"`.
#' @param dictionary The result of [fit_dictionary()] or [read_dictionary()].
#' @returns A live hook, which works with [with_hooks()] and its relatives.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$ReLU(), nn$Linear(8L, 3L))
#' dictionary <- fit_dictionary(extract_activations(model, iris[1:4], "1"), "1", 6, k = 2, 100)
#'
#' hook <- hook_dictionary(model, "1", dictionary)
#' extract_activations(model, iris[c(1, 51, 101), 1:4], "1:features")[[1]]
#' patch_sweep(model, iris[1:4], 1, "1:features", by = "feature", ablate = "zero")
#' with_hooks(hook_ablate(model, "1:features", 1:2, "feature"), run_model(model, iris[1, 1:4]))
#' remove_hooks(hook)
#' @export
hook_dictionary <- function(model, layer, dictionary, element = NULL) {
  new_watcher(call_python(
    "hook_dictionary",
    model = as_model(model), layer = as_string(layer), dictionary = as_dictionary(dictionary),
    element = as_element(element), .live = TRUE
  ))
}

#' Read and write sparse dictionaries
#'
#' `read_dictionary()` reads the folders of SAELens (standard, TopK and JumpReLU) and of sparsify.
#' It reads only settings and weights, and runs no code. Any other kind of dictionary, and any
#' setting that is not implemented, is refused, with an error that names it. `write_dictionary()`
#' writes a folder that SAELens loads too.
#'
#' SAELens names layers as TransformerLens does. Its `blocks.6.hook_resid_post` is the output of
#' block 6, `hook_resid_pre` is that block's `:input`, and `hook_mlp_out` is its MLP. Most published
#' dictionaries were fitted to texts that begin with a start token, so begin your texts with one
#' too.
#'
#' @inheritParams hook_dictionary
#' @param path The folder that holds `cfg.json`. A folder on the Hugging Face hub is written as
#'   `"owner/repository/folder"`.
#' @param center Whether the dictionary was fitted to vectors from which their own mean was
#'   subtracted, as TransformerLens can do to a residual stream. By default, as its files say. Give
#'   `FALSE` for a model with RMS norms, such as Llama, in which TransformerLens ignores that
#'   setting.
#' @param revision The branch, tag or commit on the hub.
#' @param progress Whether to show the progress of a download.
#' @param overwrite Whether to replace a dictionary that is there.
#' @returns `read_dictionary()` returns a dictionary, as [fit_dictionary()] describes it. Any shift
#'   or centring of its input is folded into the encoder. `write_dictionary()` returns `path`,
#'   invisibly.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' dictionary <- fit_dictionary(list(flowers = iris[1:4]), "flowers", features = 6, k = 2)
#' folder <- write_dictionary(dictionary, tempfile())
#' read_dictionary(folder)
#' @export
read_dictionary <- function(path, center = NULL, revision = NULL, progress = interactive()) {
  new_dictionary(call_python(
    "read_dictionary",
    path = as_path(path), center = if (!is.null(center)) as_flag(center),
    revision = as_string(revision, null = TRUE), progress = as_progress(progress)
  ))
}

#' @rdname read_dictionary
#' @export
write_dictionary <- function(dictionary, path, overwrite = FALSE) {
  call_python(
    "write_dictionary",
    dictionary = as_dictionary(dictionary), path = as_path(path), overwrite = as_flag(overwrite),
    .live = TRUE
  )
  invisible(path)
}

dictionary_vectors <- c("encoder_bias", "decoder_bias", "threshold")

new_dictionary <- function(fields) {
  fields[dictionary_vectors] <- lapply(fields[dictionary_vectors], as.vector)
  fields[c("explained", "dead")] <- lapply(fields[c("explained", "dead")], `%||%`, NA_real_)
  fields["k"] <- list(if (!is.null(fields$k)) as.integer(fields$k))
  new_result(fields, c("torchhooks_dictionary", "list"))
}

# Python checks the shapes.
as_dictionary <- function(x, call = rlang::caller_env()) {
  if (is_python(x)) {
    return(x)
  }
  needed <- c("encoder", "decoder", "encoder_bias", "decoder_bias")
  ok <- is.list(x) && all(needed %in% names(Filter(Negate(is.null), unclass(x))))
  check_that(ok, "the result of `fit_dictionary()` or `read_dictionary()`", x, "dictionary", call)
  weights <- lapply(stats::setNames(nm = c(needed, "threshold")), function(name) {
    if (!is.null(x[[name]])) as_doubles(x[[name]], paste0("dictionary$", name), call)
  })
  known <- Filter(\(own) length(own) == 1 && !is.na(own), x[c("explained", "dead", "layer")])
  k <- as_count(x[["k"]], null = TRUE, arg = "dictionary$k", call = call)
  c(weights, list(k = k), known)
}

#' @export
print.torchhooks_dictionary <- function(x, ...) {
  count <- commas(nrow(x$decoder))
  kind <- if (is.null(x$threshold)) "ReLU" else "JumpReLU"
  kind <- if (is.null(x$k)) kind else paste("top", x$k)
  writeLines(c(
    sprintf("<dictionary> %s features (%s), width %d", count, kind, ncol(x$decoder)),
    if (!is.null(x$layer)) paste("Fitted to:", x$layer),
    if (!is.na(x$explained)) sprintf("Held-out variance explained: %.1f%%", 100 * x$explained),
    if (!is.na(x$dead)) sprintf("Dead features: %.1f%%", 100 * x$dead)
  ))
  invisible(x)
}
