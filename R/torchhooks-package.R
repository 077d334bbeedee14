#' @description
#' Hook layers of PyTorch and fastai models and get their activations and gradients as R arrays.
#' What you get back is what the layer computed, a row's result is that of the row alone, and your
#' model is as you left it.
#'
#' @section Models and layers:
#' A *model* is any `torch.nn.Module` or a fastai `Learner`, from [load_model()] or made through
#' reticulate. Layers are named by torch's dotted paths, such as `"layer1.0.conv1"`; the model
#' itself is `"(model)"`. [find_layers()] and [layer_info()] list them.
#'
#' `layers` takes addresses, for reading and for editing:
#' * `"layer1.0.relu"` is the layer's output. A layer that is called several times in one pass
#'   gives `name#1`, `name#2` and so on.
#' * `"layer1.0.relu#2"` is its second call alone.
#' * `"layer1.0.conv1:input"` is what it was given: its first argument that holds a tensor.
#'   `"layer1.0.relu:input#2"` combines the two.
#' * `"layer1.0:add"` is an operation in the layer, and `"transformer.h.3.attn:pattern"` a part of
#'   its attention; see [find_ops()].
#' * `"transformer.h.3:features"` is what [hook_dictionary()] finds in the layer.
#' * `"(blocks)"` is each of the blocks that the model repeats, such as a ResNet's residual blocks
#'   or a transformer's layers. An address may go on from there, as in `"(blocks).mlp"`.
#'
#' In the path, `*` stays within one segment and `**` crosses segments. A module's own name wins
#' over this syntax. `NULL` means the model's direct children, where a `ModuleList` or `ModuleDict`
#' stands for its members.
#'
#' @section Inputs:
#' An input `x` is one of:
#' * an array, matrix, numeric data frame or tensor, with one row per sample, or [as_rows()] of an
#'   array that has them along another dimension;
#' * an unnamed list of those (positional arguments), or a named list or tokenizer output (keyword
#'   arguments);
#' * a torch or fastai data loader;
#' * for a pretrained model, a character vector of what it takes: sentences, or the paths of
#'   pictures or sounds, or a folder of those, prepared as its own configuration says;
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
#' Results are plain R data, which survive [saveRDS()] and print and plot without Python.
#' `dim(a)` is the tensor's shape, and `a[i, j]` is `t[i - 1, j - 1]`. All indices that you give
#' or get start at 1; only a Python tensor, as your own hook or pool is given, counts from 0.
#' Numbers are doubles. Arrays have the input's row names, and [axes()] and [token_table()] say what
#' their other dimensions hold.
#'
#' Models, tensors, hooks, recorders, runners and snapshots are live Python objects. They do not
#' survive `saveRDS()` or a cached chunk. Nor does a cached chunk repeat what it did to them, such
#' as training, so a chunk that makes or changes a model must be uncached, or the last to use it.
#'
#' @section Padding:
#' Sentences of unequal length are padded on the right. Some models let padding change the real
#' tokens; a dry run finds that out, and their sentences are batched by equal lengths instead.
#' Hooks and edits still meet the rows in your order and your batches. Input that you padded
#' yourself is run as it is, with a warning if its padding leaks. A model that is random even in
#' eval mode gives a warning too. [model_facts()] shows what was found.
#'
#' Your own functions need not know of our padding. If a `target`, the function of [hook_edit()] or
#' a plain torch hook looks across tokens, it is called again for each length with the padding cut
#' off, and each row gets the result for its own length.
#'
#' [extract_activations()] and a [Recorder()] give `NA` for the padding. [run_model()], hooks and
#' gradients give what the model computed there, and `NA` where it computed nothing.
#'
#' An encoder-decoder that builds its decoder's input, as BART does, is left to do so. Any other
#' gets its start token, and so has one position in its decoder, unless [as_texts()] gives the
#' decoder a text.
#'
#' @section Conditions:
#' Errors have the class `torchhooks_error` and warnings `torchhooks_warning`, beside a specific
#' one such as `torchhooks_layer_error`. Where a layer is at fault, the field `layer` names it.
#'
#' @section Python:
#' Python starts on first use. Unless you have chosen one, for instance with the environment
#' variable `RETICULATE_PYTHON`, reticulate provides it with the packages that each feature needs.
#' The examples run only if the environment variable `TORCHHOOKS_USE_PYTHON` is `true`, since a
#' first start downloads torch.
#' @importFrom rlang .data %||% :=
"_PACKAGE"
