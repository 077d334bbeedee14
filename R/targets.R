#' A score for each row
#'
#' The value of any `target` for each row, such as a logit difference or the log-probability of an
#' answer. Edits apply, but hooks that only watch do not see these passes. A language model computes
#' only the logits that are read. No start token is added, unless `x` includes one, as the result of
#' [as_words()] does.
#'
#' @inheritParams layer_gradients
#' @inheritParams extract_activations
#' @param target What is scored, as in [layer_gradients()]: the logit of a class or token, one of
#'   the [targets], or a function of the output. If it has the names of the rows, it is matched to
#'   them by name. By default, each row's highest logit.
#' @returns A number for each row, with the rows' names. Without a `target`, printing also shows
#'   each row's class, which the attributes `target` and `label` hold.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("distilbert/distilgpt2")
#' prompts <- c(one = "The key to the cabinets", many = "The keys to the cabinet")
#' score_rows(model, prompts, versus(" are", " is"))
#' score_rows(model, prompts, target_log_prob(" are on the table."))
#'
#' ablation <- hook_ablate(model, "transformer.h.2.mlp")
#' with_hooks(ablation, score_rows(model, prompts, target_kl()))
#' @export
score_rows <- function(model, x, target = NULL, positions = NULL, batch_size = 32,
                       progress = interactive()) {
  found <- call_python(
    "score_rows",
    model = as_model(model), x = as_input(x, model),
    target = as_target(target, x = x, by_name = TRUE), positions = as_token_positions(positions),
    batch_size = as_count(batch_size), progress = as_progress(progress),
    row_names = input_row_names(x)
  )
  scores <- stats::setNames(as.double(found$values), found$row_names)
  if (!is.null(target)) {
    return(scores)
  }
  new_result(
    scores, c("torchhooks_scores", "numeric"),
    target = classes_from_one(found$target), label = found$label
  )
}

plain_scores <- function(x) stats::setNames(as.vector(x), names(x))

#' @export
print.torchhooks_scores <- function(x, ...) {
  classes <- attr(x, "label") %||% unnamed_class(attr(x, "target"))
  print(plain_scores(x), ...)
  writeLines(paste("Highest logits, of", toString(encodeString(classes, quote = "'"), width = 70)))
  invisible(x)
}

# What is computed from them is no longer a highest logit.
#' @export
Ops.torchhooks_scores <- function(e1, e2) plain_scores(NextMethod())

#' @export
all.equal.torchhooks_scores <- function(target, current, ...) {
  all.equal(plain_scores(target), plain_scores(current), ...)
}

#' @exportS3Method waldo::compare_proxy
compare_proxy.torchhooks_scores <- function(x, path) list(object = plain_scores(x), path = path)

#' Differences and probabilities as targets
#'
#' These make a `target` for [score_rows()], [patch_sweep()], [layer_gradients()], [attribution()]
#' and [grad_cam()]. [logit_attribution()] takes `versus()` of two tokens.
#'
#' * `versus()` is the score of `a` less that of `b`. For two classes, that is their log-odds.
#' * `target_log_prob()` is the natural logarithm of an answer's probability.
#' * `target_kl()` is how far the prediction has moved from the unedited model's: the
#'   Kullback-Leibler divergence KL(unedited || this), in nats.
#'
#' @section Answers:
#' An answer's text is tokenised by itself and appended to the row, so begin it with a space if a
#' space should separate the two. It may have any number of tokens, or just one for a masked model,
#' where it is read at the mask. An encoder-decoder's answer is its decoder's text, after the
#' decoder's opening special tokens, or it continues a `decoder` text that you gave. No end token is
#' scored. `target_kl()` is read at the same position. Without a `decoder` text, a plain token as
#' `target` is read right after the decoder's start token, where Whisper predicts the language; give
#' a `decoder` text to read it at a later position.
#'
#' All but the answer's last token enter the model. Edits apply to them too, as in a generation, but
#' `positions` count the row's own tokens, and [hook_patch()] changes those alone. Gradients,
#' attributions and the patches of [patch_sweep()] by token also cover only the row's own tokens. A
#' sweep's other patches include the answer's tokens, which are appended to its `source` as well.
#'
#' @section Divergence:
#' The unedited prediction is that for `x`, without any of this package's edits. It stays fixed,
#' also for a sweep's `source` and for an attribution's altered inputs. The divergence has zero
#' gradient at the unedited model. So without an edit, a method that takes its only gradient at that
#' point is refused.
#'
#' Probabilities are the softmax of the output. An output that already adds up to 1 is taken as it
#' is, with a warning.
#'
#' @param a,b Any two targets, such as classes or tokens, by their text or their index from 1: one
#'   for all rows, or one for each.
#' @param answer A class by its label or its index from 1, a token, or a text: one for all rows, or
#'   one for each. If it has the names of the rows, it is matched to them by name.
#' @returns A plain list that can be saved.
#' @examples
#' versus(" Mary", " John")
#' versus(target_log_prob(" New York"), target_log_prob(" Los Angeles"))
#' target_kl()
#' @seealso [target_unit()], [target_box()] and [target_region()]
#' @aliases targets
#' @export
versus <- function(a, b) {
  sides <- list(a = a, b = b)
  for (side in names(sides)) {
    own <- sides[[side]]
    ok <- is_classes(own) || is.function(own) || is_made_target(own)
    check_that(ok, "a target, such as classes or tokens", own, side, environment())
  }
  new_result(sides, "torchhooks_versus")
}

#' @rdname versus
#' @export
target_log_prob <- function(answer) {
  check_that(is_classes(answer), "classes, tokens or texts", answer, "answer", environment())
  new_result(list(answer = answer), "torchhooks_log_prob")
}

#' @rdname versus
#' @export
target_kl <- function() new_result(list(), "torchhooks_kl")

#' Units, boxes and regions as targets
#'
#' These make a `target` for [score_rows()], [patch_sweep()], [layer_gradients()], [attribution()]
#' and [grad_cam()], also within [versus()].
#'
#' * `target_unit()` is a unit inside the model: its mean over its map or over a row's real tokens,
#'   or its value at `positions`. The units are a layer's channels, heads or features.
#' * `target_box()` is the class logit of a detector's `n`-th most confident box.
#' * `target_region()` is a segmenter's mean logit for a class, within a mask.
#'
#' A box is chosen by the unedited model on the unaltered input, and that same box is scored from
#' then on. That needs a detector with fixed queries, such as DETR or YOLOS. For these, a class as
#' `target` stands for the box that is most confident of that class, and leaving out `target` means
#' `target_box(1)`.
#'
#' @param layer The address of one layer.
#' @param unit The unit, from 1: one for all rows, or one for each.
#' @param n The box's rank by confidence.
#' @param mask A logical matrix `[height, width]`, or an array `[row, height, width]`. Its size is
#'   that of the photo, of [model_input()], or of the model's output. If several of these sizes fit,
#'   it is taken to be for the photo.
#' @param label The class, by its label or its index from 1: one for all rows, or one for each.
#' @returns A plain list that can be saved.
#' @examples
#' target_unit("layer3", 12)
#' target_box(2)
#' target_region(diag(8) == 1, "sky")
#' @export
target_unit <- function(layer, unit) {
  check_that(is_whole(unit, 1), "whole numbers of at least 1", unit, "unit", environment())
  new_result(list(layer = as_string(layer), unit = unit), "torchhooks_unit")
}

#' @rdname target_unit
#' @export
target_box <- function(n = 1) new_result(list(n = as_count(n)), "torchhooks_box")

#' @rdname target_unit
#' @export
target_region <- function(mask, label) {
  ok <- length(dim(mask)) %in% 2:3 && is.atomic(mask) && all(mask %in% 0:1)
  check_that(ok, "a logical matrix or array", mask, "mask", environment())
  check_that(is_classes(label), "a class", label, "label", environment())
  new_result(list(mask = mask, label = label), "torchhooks_region")
}

is_classes <- function(x) {
  if (rlang::is_bare_list(x)) {
    return(length(x) > 0 && all(vapply(x, function(own) is.atomic(own) && is_classes(own), TRUE)))
  }
  is_whole(x, 1) || (is.character(x) || is.factor(x)) && length(x) > 0 && !anyNA(x)
}

is_made_target <- function(x) {
  inherits(x, paste0("torchhooks_", c("versus", "log_prob", "kl", "unit", "box", "region")))
}

target_text <- function(x) {
  against <- if (is.list(x) && inherits(x[["b"]], "torchhooks_versus")) "(%s)" else "%s"
  switch(class(x)[[1]],
    `function` = "a function",
    torchhooks_versus = paste(target_text(x$a), "versus", sprintf(against, target_text(x$b))),
    torchhooks_log_prob = paste0("log p(", target_text(x$answer), ")"),
    torchhooks_kl = "KL divergence from the unedited model",
    torchhooks_unit = paste("unit", toString(x$unit, width = 35), "of", x$layer),
    torchhooks_box = paste("box", x$n, "by confidence"),
    torchhooks_region = paste(target_text(x$label), "in a region"),
    toString(encodeString(as.character(x), quote = "'"), width = 35)
  )
}

print_target <- function(x, ...) {
  writeLines(paste("<target>", target_text(x)))
  invisible(x)
}

#' @export
print.torchhooks_versus <- print_target

#' @export
print.torchhooks_log_prob <- print_target

#' @export
print.torchhooks_kl <- print_target

#' @export
print.torchhooks_unit <- print_target

#' @export
print.torchhooks_box <- print_target

#' @export
print.torchhooks_region <- print_target

# Python's form of a target. Without `by_name`, classes are paired with the rows by their order.
as_target <- function(target, call = rlang::caller_env(), x = NULL, by_name = FALSE) {
  if (is.function(target)) {
    return(as_callback(target, "value", call = call, takes = "output"))
  }
  if (is_made_target(target)) {
    return(as_made_target(target, call, x, by_name))
  }
  if (by_name) {
    target <- in_order_of_rows(target, result_row_names(x), "target", call)
  } else if (is.atomic(target) && !is.null(names(target))) {
    check_same_order(result_row_names(x), target = names(target))
  }
  if (rlang::is_bare_list(target) && is_classes(target)) {
    unname(lapply(target, function(of_row) as.list(as_target(unname(of_row), call))))
  } else if (is.character(target) || is.factor(target)) {
    as_strings(as.character(target), "target", call)
  } else {
    as_indices(target, call = call)
  }
}

as_made_target <- function(target, call, x, by_name) {
  make <- function(.name, ...) call_python(.name, ..., .live = TRUE, .call = call)
  of_rows <- function(own) as_target(own, call, x, by_name = TRUE)
  masks <- function() {
    if (is.matrix(target$mask)) {
      return(target$mask)
    }
    rows <- stats::setNames(seq_len(nrow(target$mask)), rownames(target$mask))
    target$mask[in_order_of_rows(rows, result_row_names(x), "mask", call), , , drop = FALSE]
  }
  switch(class(target)[[1]],
    torchhooks_versus = make("versus", !!!lapply(target[c("a", "b")], as_target, call, x, by_name)),
    torchhooks_log_prob = make("target_log_prob", answer = of_rows(target$answer)),
    torchhooks_kl = make("target_kl"),
    torchhooks_unit = make("target_unit", layer = target$layer, unit = of_rows(target$unit)),
    torchhooks_box = make("target_box", n = target$n),
    torchhooks_region = make("target_region", mask = masks() + 0, label = of_rows(target$label))
  )
}

result_row_names <- function(x) {
  if (inherits(x, "torchhooks_words")) {
    return(unique(attr(x, "by_row")$by))
  }
  if (inherits(x, "torchhooks_input")) names(x) else unlist(input_row_names(x))
}

# Names that are none of the rows' say nothing about them, as those that `sapply()` leaves.
in_order_of_rows <- function(values, rows, arg, call) {
  own <- names(values)
  if (length(values) < 2 || identical(own, rows) || !any(own %in% rows)) {
    return(values)
  }
  if (anyDuplicated(own) || !all(rows %in% own)) {
    message <- c(
      paste0("`", arg, "` has some names of the rows of `x`, but not each of them once."),
      i = "To pair them by their order, use `unname()`."
    )
    abort_torchhooks("argument", message, call = call)
  }
  values[rows]
}

# Each row's class, or a list if a row has one for each of its positions.
classes_from_one <- function(classes) {
  if (is.list(classes)) lapply(classes, `+`, 1) else if (!is.null(classes)) classes + 1
}
