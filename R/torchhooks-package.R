#' @description
#' Hook layers of PyTorch and fastai models and get their activations and gradients as R arrays. You
#' get back what the layer computed. Each row's result is the same as if that row had been run
#' alone, and your model is left unchanged.
#'
#' @section Models and layers:
#' A *model* is any `torch.nn.Module` or a fastai `Learner`, from [load_model()] or made through
#' reticulate. Layers are named by torch's dotted paths, such as `"layer1.0.conv1"`; the model
#' itself is `"(model)"`. [find_layers()] and [layer_info()] list them.
#'
#' A *row* is one sample, such as a text or a picture, and a *pass* (forward pass) is one run of the
#' model on a batch of rows. The argument `layers` takes *addresses*: strings that say which value
#' in the model to read or edit.
#' * `"layer1.0.relu"` is the layer's output. A layer that is called several times in one pass
#'   gives `name#1`, `name#2` and so on.
#' * `"layer1.0.relu#2"` is its second call alone.
#' * `"layer1.0.conv1:input"` is what the layer was given: its first argument that holds a tensor.
#'   `"layer1.0.relu:input#2"` combines the two.
#' * `"layer1.0:add"` is an operation in the layer, and `"transformer.h.3.attn:pattern"` a part of
#'   its attention; see [find_ops()].
#' * `"transformer.h.3:features"` is what [hook_dictionary()] finds in the layer.
#' * `"(blocks)"` is each of the blocks that the model repeats, such as a ResNet's residual blocks
#'   or a transformer's layers. An address may continue into the blocks, as in `"(blocks).mlp"`.
#'
#' Paths may be *globs*, with wildcards: `*` matches within one segment (the text between two dots),
#' and `**` matches across segments. If a string is exactly a module's name, it means that module,
#' whatever this syntax says. `NULL` means the model's direct children, where a `ModuleList` or
#' `ModuleDict` stands for its members.
#'
#' @section Inputs:
#' An input `x` is one of:
#' * an array, matrix, numeric data frame or tensor, with one row per sample, or [as_rows()] of an
#'   array that has its samples along another dimension;
#' * an unnamed list of those (positional arguments), or a named list or tokenizer output (keyword
#'   arguments);
#' * a torch or fastai data loader;
#' * for a pretrained model, a character vector of what it takes: sentences, or the paths of
#'   pictures or sounds, or a folder of such files, prepared as its own configuration says;
#' * pictures, texts or sounds for any model, from [as_images()], [as_texts()] and [as_sounds()],
#'   or a list of those;
#' * a table's words from [as_words()], or conversations from [as_chat()];
#' * for a Learner, also the items or data frame that its loaders take.
#'
#' [model_input()] shows what the model would be given. A plain array is never normalised.
#' R numbers become the model's floating type. Whole numbers become integers where an embedding
#' needs them, or for arguments named like `input_ids` or `edge_index`. For any other integer
#' input, use [to_tensor()]. Token ids and numeric labels pass unchanged, and a factor by itself
#' becomes its 0-based codes. A data frame with factors needs [model.matrix()], or a Learner. `NA`
#' is an error.
#'
#' @section Results:
#' Results are plain R data, which survive [saveRDS()] and print and plot without Python. `dim(a)`
#' is the tensor's shape, and `a[i, j]` is `t[i - 1, j - 1]`. All indices that you give or get start
#' at 1; only Python tensors, such as those given to your own hook or pool, count from 0. Numbers
#' are doubles. Arrays have the input's row names, and [axes()] and [token_table()] say what their
#' other dimensions hold.
#'
#' Models, tensors, hooks, recorders, runners and snapshots are live Python objects. They do not
#' survive `saveRDS()` or a cached chunk. Nor does a cached chunk repeat what it did to such
#' objects, for instance training. So a chunk that makes or changes a model must be uncached, or be
#' the last chunk to use that model.
#'
#' @section Padding:
#' Sentences of unequal length are padded on the right. In some models the padding *leaks*: it
#' changes the values of the real tokens. The package detects this by a *dry run*, a trial on a copy
#' of the model, and then batches sentences of equal length together. Hooks and edits still see the
#' rows in your order and your batches. Input that you padded yourself is run as it is, with a
#' warning if its padding leaks. A model that is random even in eval mode gives a warning too.
#' [model_facts()] shows what was found.
#'
#' Your own functions need not allow for the padding that this package adds. If a `target`, the
#' function of [hook_edit()] or a plain torch hook looks across tokens, it is called again for each
#' length with the padding cut off, and each row gets the result for its own length.
#'
#' [extract_activations()] and a [Recorder()] give `NA` for the padding. [run_model()], hooks and
#' gradients give what the model computed there, and `NA` where it computed nothing.
#'
#' Some encoder-decoders, such as BART, build their decoder's input themselves. Any other
#' encoder-decoder is given its start token, and so has one position in its decoder, unless
#' [as_texts()] gives the decoder a text.
#'
#' @section Conditions:
#' Errors have the class `torchhooks_error` and warnings `torchhooks_warning`, beside a specific
#' class such as `torchhooks_layer_error`. Where a layer is at fault, the field `layer` names it.
#'
#' @section Python:
#' Python starts on first use. Unless you have chosen a Python, for instance with the environment
#' variable `RETICULATE_PYTHON`, reticulate provides one, with the packages that each feature needs.
#' The examples run only if the environment variable `TORCHHOOKS_USE_PYTHON` is `true`, since a
#' first start downloads torch.
#' @importFrom rlang .data %||% :=
"_PACKAGE"
