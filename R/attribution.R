#' Explain a prediction by its pixels, words, columns or groups
#'
#' Says how much each cell of the input, or each unit of a layer, contributes to each row's score.
#' Positive numbers speak for the `target`, and negative ones against it.
#'
#' The score is the target's logit. A language model's logits all rise and fall together, so for
#' such a model compare two tokens with [versus()].
#'
#' @section Methods:
#' | `method` | A cell's number is | Passes per row |
#' |---|---|---|
#' | `"integrated_gradients"` | its share of the change in score from the baseline | 32 to 992 |
#' | `"gradient"` | the slope of the score, with its sign | 1 |
#' | `"gradient_x_input"` | the slope times the value, less `baseline` if one is given | 1 |
#' | `"smoothgrad"` | the mean slope over noisy copies of the row | 32 |
#' | `"occlusion"` | what the score loses when its window is set to the baseline | 1 per window |
#' | `"shapley"` | its mean loss over all orders of removal | up to 1,024, or 64 per group |
#'
#' Integrated gradients check themselves: a row's numbers must add up to its change in score, within
#' 1%. A warning names the rows that do not. Occlusion and Shapley values need no gradients.
#' [check_attribution()] tests which method to trust.
#'
#' Shapley values add up to the change in score. They are exact for up to ten groups that differ
#' from the baseline. Beyond that, orders are sampled in opposite pairs, and the attribute `se` has
#' each value's standard error. The limits for one row are 1,000 groups and 2,000,000 forward
#' passes.
#'
#' Tokens and categories have no slope, so they are explained at their embeddings, and the features
#' are summed. Before a layer norm, as in BERT and GPT-2, plain slopes sum to zero; `"gradient"` and
#' `"smoothgrad"` then warn, and `norm = TRUE` gives their size instead. Masks and a decoder's text
#' are held fixed. Edits such as [hook_ablate()] apply, and hooks that only watch see nothing.
#'
#' @section Groups:
#' With `by`, gradient methods add up over each group, and the other methods remove each group as a
#' whole. `by` may be:
#' * `"word"`, for the words of texts, which are split at spaces or given by [as_words()]. Special
#'   tokens belong to no word.
#' * The name of an axis, as [axes()] or the names of the `dimnames` have it, such as `"channel"`.
#' * A vector with a group for each column, such as the factor that each dummy column comes from, or
#'   for each index along one axis. A named vector is matched by name.
#' * An array with a group for each element of a row. For pictures it may be `[height, width]`, at
#'   the size of the photo or of [model_input()].
#'
#' An element whose group is `NA` is never removed. A group with no element in a row, such as a
#' region that the crop cuts off, gets `NA`.
#'
#' @section Baselines:
#' | Input | Default baseline |
#' |---|---|
#' | texts | the padding token in place of every token but the special ones |
#' | a table | the column means of `x`; for a categorical column, its mean embedding |
#' | pictures | zero after normalisation, which is a grey picture |
#' | sounds | silence |
#' | other arrays | zero |
#'
#' Column means depend on all the rows of `x`. With the training table as `background`, a row's
#' result depends on no other row of `x`. A single row with neither `baseline` nor `background` is
#' an error, unless the model is a Learner that still has its training data.
#'
#' @inheritParams layer_gradients
#' @inheritParams extract_activations
#' @param method One of the six below.
#' @param layer The address of one layer, whose units are explained instead of the input. Their
#'   baseline is what the layer gives for the input's baseline.
#' @param baseline What the rows are compared with: a number for every cell, on the scale of
#'   [model_input()]; a token such as `"[MASK]"`; or an input like `x`, with one row or as many as
#'   `x`. A vector is one row, and named columns are matched by name.
#' @param steps For integrated gradients, the number of Gauss-Legendre points on the path from the
#'   baseline to the input. By default 32, doubled up to 512 for the rows that need it. For
#'   SmoothGrad, the number of noisy copies. For sampled Shapley values, the number of orders: by
#'   default 64, or with a `background` as few as 4 for each of its rows. At most 4,096.
#' @param window,stride For occlusion: the window's side, and how far it moves, as one number or one
#'   for each axis. Channels and features are taken whole. The default window is one token, column
#'   or unit, a 14th of a picture's side, a 50th of a signal or a 6th of a volume's side. The
#'   default stride is the window. Where windows overlap, a cell gets their mean.
#' @param noise For SmoothGrad: the standard deviation of the noise, as a share of the range of each
#'   row's values. [set_seed()] makes it repeatable.
#' @param batch_size Rows per forward pass. These are mostly altered copies of a few rows of `x`. By
#'   default, a batch holds about a million numbers in all.
#' @param by The groups to explain by; see below.
#' @param background An input like `x`, such as the training table, whose rows each serve as the
#'   baseline in turn. The result is the mean over these baselines. Time grows with their number, so
#'   a random sample of about 100 is usual. Texts must all have as many tokens as those of `x`.
#' @param norm For `"gradient"` and `"smoothgrad"`: whether to give the norm of the slopes within a
#'   token or a group, rather than their sum.
#' @returns An array shaped and named as the input or the layer: `[row, column]` for a table,
#'   `[row, channel, height, width]` for pictures, and `[row, token]` for texts, with `NA` at
#'   padding. [token_table()] has the tokens and their words. A model with several inputs gives a
#'   named list of such arrays. With `by` it is `[row, group]`, named by the groups. The words of
#'   several texts are in the attribute `words`.
#'
#'   The attributes are `method`, `baseline` (in words), and for each row `score`, `target` and
#'   `label`; for integrated gradients and Shapley values also `baseline_score` and `steps`.
#'   [autoplot()] draws it, and [`as_tibble(x, long = TRUE)`][as_tibble] makes it a table.
#' @references Sundararajan, Taly and Yan (2017). Axiomatic attribution for deep networks. *ICML*.
#'
#'   Smilkov et al. (2017). SmoothGrad: removing noise by adding noise. *arXiv:1706.03825*.
#'
#'   Zeiler and Fergus (2014). Visualizing and understanding convolutional networks. *ECCV*.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$Tanh(), nn$Linear(8L, 3L))
#' autoplot(attribution(model, iris[1:4], target = 1))
#' parts <- c("sepal", "sepal", "petal", "petal")
#' attribution(model, iris[1:2, 1:4], 1, "shapley", by = parts, background = iris[1:4])
#'
#' gpt <- load_model("distilbert/distilgpt2")
#' attribution(gpt, "Rome is the capital of", versus(" Italy", " Spain"), by = "word")
#' @export
attribution <- function(model, x, target = NULL, method = "integrated_gradients", layer = NULL,
                        baseline = NULL, steps = NULL, window = NULL, positions = NULL,
                        stride = NULL, noise = 0.15, batch_size = NULL, progress = interactive(),
                        max_bytes = NULL, by = NULL, background = NULL, norm = FALSE) {
  groups <- as_groups(by, x, model)
  check_same_order(input_row_names(x), baseline = if (NROW(baseline) > 1) rownames(baseline))
  found <- call_python(
    "attribution",
    model = as_model(model), x = as_input(x, model), target = as_target(target, x = x),
    method = as_string(method), layer = as_string(layer, null = TRUE),
    baseline = as_baseline(baseline, x, model), steps = as_count(steps, null = TRUE),
    window = if (!is.null(window)) as_counts(window), positions = as_token_positions(positions),
    stride = if (!is.null(stride)) as_counts(stride), noise = as_number(noise),
    batch_size = as_count(batch_size, null = TRUE), progress = as_progress(progress),
    max_bytes = as_bytes(max_bytes), row_names = input_row_names(x), by = groups$by,
    background = as_background(background, x, model), norm = as_flag(norm)
  )
  if ("axis_names" %in% names(found)) {
    found <- list(x = found) # one result, rather than one for each of the model's arguments
  }
  given <- plain_arguments(target, positions, baseline, background)
  inputs <- if (rlang::is_bare_list(x)) x[names(found)] else list(x)
  results <- Map(as_attribution, found, inputs, list(groups), list(given))
  if (length(results) == 1) results[[1]] else results
}

as_baseline <- function(baseline, x, model, call = rlang::caller_env()) {
  names_column <- !is.null(names(baseline)) && length(dim(x)) == 2 && !is.null(colnames(x))
  if (is.null(baseline) || (is_lone(baseline) && is.numeric(baseline) && !names_column)) {
    return(unname(baseline))
  }
  if (is.numeric(baseline) && is.null(dim(baseline)) && length(dim(x)) == 2) {
    baseline <- if (is_learner(model)) as.data.frame(t(baseline)) else t(baseline)
  }
  if (is.array(baseline) && length(dim(baseline)) > 2) {
    sorted <- try(in_order_of_axes(baseline, cell_dimnames(x, baseline), "", call), silent = TRUE)
    if (!identical(sorted, baseline)) {
      message <- "`baseline` has other names along an axis than `x`, but is paired by order."
      warning(torchhooks_warning("order", message))
    }
  }
  as_partner(baseline, x, model, "baseline", call)
}

as_background <- function(background, x, model, call = rlang::caller_env()) {
  if (is.array(background) && length(dim(background)) > 2) {
    background <- in_order_of_axes(background, cell_dimnames(x, background), "background", call)
  }
  if (!is.null(background)) as_partner(background, x, model, "background", call)
}

# What a later check of the result repeats, as far as it is plain data.
plain_arguments <- function(target, positions = NULL, baseline = NULL, background = NULL) {
  is_plain <- function(x) is.null(x) || is.atomic(x) || is.list(x) && all(vapply(x, is_plain, TRUE))
  c(
    if (is_plain(target)) list(target = target, positions = positions),
    if (is_plain(list(baseline, background))) {
      list(has_baseline = TRUE, baseline = baseline, background = background)
    }
  )
}

as_attribution <- function(found, x, groups, given) {
  values <- found$values
  is_grouped <- !is.null(found$groups)
  tokens <- if (!is.null(found$token_columns)) as_token_table(found$token_columns, found$row_names)
  is_table <- found$kind == "table" && !is_python(x) && length(dim(x)) == 2 && !is_grouped
  x <- if (!is_python(x)) x
  by_group <- if (is_grouped) list(found$row_names, group_names(found, x, groups))
  names <- by_group %||% cell_names(found, x, tokens)
  dimnames(values) <- if (any(lengths(names) > 0)) names
  if (is_grouped) {
    cells <- if (identical(dim(x), dim(found$groups))) cell_dimnames(x, found$groups)
    cells <- if (is.null(found$cell_columns)) cells else list(NULL, found$cell_columns)
    found$groups <- array(found$groups + 1, dim(found$groups), if (found$kind != "layer") cells)
  }
  axes <- as_axes(found$axis_names)
  axes[[1]][[2]] <- groups$axis %||% axes[[1]][[2]]
  new_result(
    values, c("torchhooks_attribution", class(values)),
    method = found$method, baseline = found$baseline, kind = found$kind, layer = found$layer,
    score = as.vector(found$score), baseline_score = as.vector(found$baseline_score),
    steps = as.vector(found$steps), target = classes_from_one(found$target),
    label = found$label, axes = axes, token_table = tokens,
    image = found$image, rate = found$rate, box = found$box, region = found$region,
    read_at = found$read_at, given = given, norm = if (found$norm) TRUE, words = found$words,
    se = if (!is.null(found$se)) array(found$se, dim(values), dimnames(values)),
    groups = found$groups, cell_axes = if (is_grouped) as_axes(found$cell_axes),
    input = if (is_table) as.data.frame(x)[found$columns %||% TRUE]
  )
}

cell_names <- function(found, x, tokens) {
  shape <- dim(found$values)
  names <- vector("list", length(shape))
  if (found$kind != "layer" && identical(dim(x), shape)) {
    names[-1] <- dimnames(x)[-1] %||% list(NULL)
    names(names) <- names(dimnames(x))
  }
  one_text <- found$kind == "text" && shape[[1]] == 1 && identical(nrow(tokens), shape[[2]])
  names[1:2] <- list(found$row_names, if (one_text) tokens$token else found$columns %||% names[[2]])
  if (any(lengths(names) > 0)) names[seq_along(shape)]
}

method_titles <- c(
  integrated_gradients = "Integrated gradients", gradient = "Gradient",
  gradient_x_input = "Gradient x input", smoothgrad = "SmoothGrad", occlusion = "Occlusion",
  shapley = "Shapley values",
  gradcam = "Grad-CAM", hirescam = "HiResCAM", layercam = "LayerCAM"
)

method_title <- function(x) {
  title <- method_titles[[attr(x, "method") %||% "gradcam"]]
  if (isTRUE(attr(x, "norm", exact = TRUE))) paste(title, "norm") else title
}

# "class 1" would be taken for the digit 1, where it is the digit 0.
unnamed_class <- function(position) paste("class at position", position)

# Each row's name, and the class that is explained.
explained_titles <- function(x) {
  target <- attr(x, "target")
  class <- sub(", .*", "", attr(x, "label") %||% if (!is.null(target)) unnamed_class(target))
  paste0(rownames(x) %||% seq_len(nrow(x)), if (length(class) > 0) paste(":", class))
}

explained_heading <- function(x) {
  names <- axes(x)[[1]]
  names <- toString(replace(names, is.na(names), "?"))
  paste0("<", method_title(x), "> ", shape_text(dim(x)), " [", names, "]")
}

# The names of one row's cells, if it has a single axis of them.
cell_labels <- function(x, row) {
  tokens <- attr(x, "token_table", exact = TRUE)
  group <- if (!is.null(attr(x, "groups"))) axes(x)[[1]][[2]]
  if (identical(group, "word")) {
    return(attr(x, "words")[[row]])
  }
  if (!is.null(tokens) && identical(axes(x)[[1]][[2]], "token")) {
    return(tokens$token[tokens$row == row])
  }
  noun <- group %||% if (attr(x, "kind") == "layer") "unit" else "column"
  colnames(x) %||% paste(noun, seq_len(ncol(x)))
}

row_summary <- function(row, x) {
  number <- function(x, format = "%.3g") sprintf(format, x)
  start <- attr(x, "baseline_score")[row]
  score <- paste("score", number(attr(x, "score")[[row]]))
  score <- if (is.null(start)) score else paste(score, "from", number(start))
  if (!is.matrix(x) || attr(x, "kind") == "sound" && is.null(attr(x, "groups"))) {
    return(score)
  }
  top <- utils::head(order(-abs(x[row, ]), na.last = NA), 3)
  cells <- encodeString(trimws(cell_labels(x, row)[top]))
  paste0(score, "; ", toString(paste(shorten(cells, 16), number(x[row, top], "%+.2g"))))
}

sampling_line <- function(errors, orders) {
  largest <- signif(max(errors, 0, na.rm = TRUE), 2)
  if (any(orders > 0)) paste0('Sampled. The standard errors, attr(x, "se"), reach ', largest, ".")
}

#' @export
print.torchhooks_attribution <- function(x, ...) {
  shown <- seq_len(min(nrow(x), 10))
  writeLines(c(
    paste(c(explained_heading(x), if (!is.null(attr(x, "layer"))) "at", attr(x, "layer")),
      collapse = " "
    ),
    paste("Baseline:", attr(x, "baseline", exact = TRUE) %||% "none"),
    if (!is.null(attr(x, "se", exact = TRUE))) sampling_line(attr(x, "se"), attr(x, "steps")),
    listing_lines(explained_titles(x), vapply(shown, row_summary, "", x = x), 10)
  ))
  invisible(x)
}

# Its labels are of its rows and cells as they stand.
#' @export
t.torchhooks_attribution <- function(x) t(x[, , drop = FALSE])
