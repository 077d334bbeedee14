# Which analyses fit is found by watching the model, not from its name.
fitting_analyses <- function(model, rows, blocks, input, values, log) {
  attempt <- function(result, what) unless_refused(result, log, what)
  scores <- attempt(first_member(run_model(model, rows$first(4))), "predictions")
  tokens <- attr(input, "token_table", exact = TRUE)
  is_text <- rows$kind == "texts" && !is.null(tokens)
  lens <- if (is_text && length(dim(scores)) == 3) unless_refused(first_lens(model, rows, tokens))
  predictions <- if (!is.null(lens)) {
    attempt(likeliest_tokens(model, rows$first(4), tokens), "predictions")
  } else if (rows$kind == "sounds" && length(dim(scores)) == 3) {
    unless_refused(transcripts(model, rows$first(4)))
  }
  predictions <- predictions %||% if (is.numeric(scores)) top_scores(scores, class_names(model))
  has_classes <- is.matrix(scores) && !is.null(class_names(model))
  maps_layer <- if (NROW(blocks) == 0 && is.matrix(scores)) last_maps(values)
  pattern <- shown_pattern(blocks, values)
  list(
    predictions = predictions, lens = lens,
    class_maps = if (!is.null(maps_layer)) {
      attempt(grad_cam(model, rows$first(4), maps_layer), "class maps")
    },
    attention = if (!is.null(pattern)) {
      attempt(attention_maps(model, rows$first(1), pattern), "attention")
    },
    surprisal = if (!is.null(lens)) {
      attempt(surprisal(model, plain_texts(rows$first(3))), "surprisal")
    },
    attribution = if (rows$kind == "table" && is.numeric(scores)) {
      attempt(column_attribution(model, rows, scores), "attribution")
    } else if (is_text && has_classes) {
      attempt(attribution(model, rows$first(2)), "attribution")
    }
  )
}

plain_texts <- function(x) stats::setNames(as.character(unclass(x)), names(x))

first_lens <- function(model, rows, tokens) {
  own <- tokens[tokens$row == 1, ]
  ending <- own$position[own$position <= asked_position(own)]
  logit_lens(model, rows$first(1), positions = utils::tail(ending, 8))
}

# A mask if there is one, or else the text's last token.
asked_position <- function(tokens) {
  is_mask <- grepl("^\\s*(\\[MASK\\]|<mask>)$", tokens$token)
  c(tokens$position[is_mask], max(tokens$position[!is.na(tokens$word)], 1))[[1]]
}

likeliest_tokens <- function(model, x, tokens) {
  positions <- unname(lapply(split(tokens, tokens$row), asked_position))
  lens <- logit_lens(model, x, k = 5, positions = positions)
  last <- lens[lens$layer == lens$layer[[nrow(lens)]], ]
  quoted <- function(text) encodeString(text, quote = "\"")
  choices <- paste0(quoted(last$token), " ", percent_text(last$probability))
  texts <- plain_texts(x)[unique(last$row)]
  text_table(
    Text = shorten(texts, 60), `At token` = quoted(last$given[!duplicated(last$row)]),
    `Likeliest tokens` = tapply(choices, last$row, toString)
  )
}

transcripts <- function(model, x) {
  texts <- generate_text(model, x)
  text_table(Row = names(texts) %||% seq_along(texts), `The first 20 tokens` = texts)
}

top_scores <- function(scores, classes) {
  if (length(dim(scores)) > 2) {
    shape <- shape_text(dim(scores)[-1])
    return(text_table(Output = paste0("No classes: each row gives ", shape, " numbers.")))
  }
  scores <- as.matrix(scores)
  names <- rownames(scores) %||% seq_len(nrow(scores))
  if (ncol(scores) == 1) {
    return(text_table(Row = names, Output = signif(scores[, 1], 4)))
  }
  is_named <- length(classes) == ncol(scores)
  labels <- if (is_named) sub(", .*", "", classes) else paste("output", seq_len(ncol(scores)))
  are_chances <- isTRUE(all(scores >= 0 & abs(rowSums(scores) - 1) < 1e-3))
  one <- function(own) {
    top <- utils::head(order(-own), 3)
    chances <- if (are_chances) own else proportions(exp(own - max(own)))
    sizes <- if (is_named) percent_text(chances[top]) else paste0("(", signif(own[top], 3), ")")
    toString(paste(labels[top], sizes))
  }
  title <- if (is_named) "Top classes, with their softmax probability" else "Highest outputs"
  text_table(Row = names, !!title := apply(scores, 1, one))
}

last_maps <- function(values) {
  has_maps <- function(layer) {
    size <- dim(values[[layer]])
    "channel" %in% axes(values)[[layer]] && length(size) > 2 && all(size[-1] > 1)
  }
  Find(has_maps, names(values), right = TRUE)
}

# The last of the blocks with the most tokens, as a decoder may have been given only one.
shown_pattern <- function(blocks, values) {
  if (NROW(blocks) == 0) {
    return(NULL)
  }
  outputs <- blocks[blocks$part == "block_output", ]
  counts <- vapply(outputs$layer, \(layer) NCOL(first_member(values[[layer]])), 1)
  block <- utils::tail(outputs$block[counts == max(counts, 0)], 1)
  Find(nzchar, blocks$layer[blocks$part == "pattern" & blocks$block %in% block])
}

# For the class that the first row gets, so that all points of the swarm answer one question.
column_attribution <- function(model, rows, scores) {
  target <- if (NCOL(scores) > 1) which.max(scores[1, ])
  attribution(model, rows$first(100), target)
}

layer_similarity <- function(model, rows, values) {
  layers <- names(values)[vapply(values, is.array, TRUE)]
  if (isTRUE(rows$size < 10) || length(layers) < 2) {
    return(NULL)
  }
  # Without a start token, a causal model gives its first token values that would swamp a mean.
  is_bare <- isTRUE(attr(values, "token_table", exact = TRUE)$word[1] == 1)
  token_pool <- if (is_bare) "last_token" else "token_mean"
  pool_for <- function(layer) {
    names <- axes(values)[[layer]]
    is_picture <- "height" %in% names || layer %in% names(attr(values, "patch_grids"))
    if (is_picture) "patch_mean" else if ("token" %in% names) token_pool else "flatten"
  }
  pools <- lapply(stats::setNames(nm = evenly(layers, 40)), pool_for)
  x <- rows$first(if (rows$kind == "sounds") 20 else 100)
  said <- pool_sentences[intersect(names(pool_sentences), unlist(pools))]
  found <- compare_layers(extract_activations(model, x, names(pools), pools))
  `attr<-`(found, "pooled", paste(said, collapse = " "))
}

pool_sentences <- c(
  patch_mean = "Values are averaged over the picture.",
  token_mean = "Values are averaged over the tokens.",
  last_token = "Values are those of each text's last token."
)
