#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_top_rows <- function(object, units = NULL, input = NULL, model = NULL, ...) {
  check_columns(object, c("unit", "rank", "row", "name", "value"))
  check_plottable(nrow(object) > 0, "Nothing is listed, so there is nothing to draw.")
  known <- rownames(attr(object, "context", exact = TRUE) %||% attr(object, "peaks", exact = TRUE))
  message <- "Some lines are from another result, or were changed. Plot each result by itself."
  check_plottable(is.null(known) || all(line_names(object) %in% known), message)
  tokens <- attr(object, "token_table", exact = TRUE)
  most <- if (is.null(tokens)) 4 else min(max(1, 27 %/% max(object$rank, 1)), 6)
  units <- units %||% utils::head(unique(object$unit), most)
  check_plottable(all(units %in% object$unit), "No such `units` are listed.")
  data <- as.data.frame(object)[object$unit %in% units, ]
  data$panel <- factor(data$unit, units, paste(attr(object, "unit", TRUE) %||% "unit", units))
  data$label <- ifelse(is.na(data$name) | data$name == "", paste("row", data$row), data$name)
  images <- if (is.null(tokens)) listed_images(object, data, input)
  if (is.character(images) && all(is.na(data$name))) {
    data$label <- names(images)
  }
  by <- attr(object, "by", exact = TRUE)
  of_lines <- function(name) attr(object, name, exact = TRUE)[line_names(data), , drop = FALSE]
  plot <- if (!is.null(tokens) && !is.null(of_lines("context")) && !anyNA(data[["token"]])) {
    plot_top_passages(data, tokens, by, of_lines("context"))
  } else if (!is.null(tokens)) {
    plot_top_texts(data, tokens, by)
  } else if (!is.null(images)) {
    model <- if (!is.null(model)) as_model(model)
    pictures <- call_python("thumbnails", images = as_input(images), model = model)
    plot_top_photos(data, pictures, of_lines("peaks"), is_cropped = !is.null(model))
  } else {
    plot_top_values(data)
  }
  heading <- if (is.null(attr(object, "unit", TRUE))) "Top rows of" else "What drives features of"
  plot + ggplot2::labs(title = paste(heading, attr(object, "layer", exact = TRUE)))
}

listed_images <- function(object, data, input, call = rlang::caller_env()) {
  files <- attr(object, "files", exact = TRUE)
  paths <- as.character(files$file[match(data$row, files$row)])
  if (is.null(input)) {
    return(if (length(paths) > 0 && all(file.exists(paths))) as_images(paths))
  }
  images <- as_images(input)
  # The ranked rows may be some of those that were extracted, or in another order.
  given <- if (is.character(images)) path.expand(as.character(images))
  places <- once_in(data$name, names(images)) %||% once_in(paths, given) %||%
    once_in(basename(paths), basename(as.character(given)))
  if (!is.null(places)) {
    return(images[places])
  }
  size <- attr(object, "rows", exact = TRUE)
  message <- paste0("`input` has ", length(images), " pictures, but ", size, " rows were ranked.")
  check_plottable(is.null(size) || length(images) == size, message, call)
  images[data$row]
}

# The places of `wanted` among `known`, if each stands there exactly once.
once_in <- function(wanted, known) {
  unique_ones <- setdiff(known, known[duplicated(known)])
  if (length(wanted) > 0 && all(wanted %in% unique_ones)) match(wanted, known)
}

# A concordance: the token stands in the middle, between what comes before and after it.
plot_top_texts <- function(data, tokens, by) {
  one <- function(i) {
    own <- tokens[tokens$row == data$row[[i]], ]
    place <- if (identical(by, "word")) own$word else own$position
    if (is.null(by) && !is.null(data$token)) { # the rows are words
      return(c("", data$token[[i]], ""))
    }
    is_known <- !is.null(data$token) && !is.na(data$token[[i]])
    marked <- if (is_known) which(place == data$position[[i]]) else 0
    runs <- list(own$position < min(marked), own$position %in% marked, own$position > max(marked))
    vapply(runs, function(run) joined_tokens(own[run, ]), "")
  }
  texts <- vapply(seq_len(nrow(data)), one, character(3))
  data$token <- truncated(texts[2, ], 20)
  half <- max(nchar(data$token, "width")) / 2 + 1.5
  left <- if (any(nzchar(texts[1, ]))) 34 - half else 0
  data$before <- shorten(texts[1, ], left)
  data$after <- truncated(texts[3, ], 68 - left - 2 * half)
  data$entry <- factor(seq_len(nrow(data)), rev(seq_len(nrow(data))))
  text <- function(column, x, hjust) {
    ggplot2::geom_text(
      ggplot2::aes(x = x, label = .data[[column]]),
      hjust = hjust, family = "mono", size = 2.6
    )
  }
  ggplot2::ggplot(data, ggplot2::aes(y = .data$entry)) +
    ggplot2::geom_tile(ggplot2::aes(0, fill = .data$value), width = 2 * half - 1, height = 0.9) +
    list(text("before", -half, 1), text("token", 0, 0.5), text("after", half, 0)) +
    ggplot2::facet_grid(panel ~ ., scales = "free_y", space = "free_y") +
    ggplot2::scale_x_continuous(NULL, breaks = NULL, limits = c(0, 68) - left - half) +
    ggplot2::scale_y_discrete(NULL, labels = \(i) plain_labels(data$label[as.integer(i)], 14)) +
    ggplot2::scale_fill_gradient("Value", low = "#FEE9A8", high = "#FB8C3C") +
    theme_layers() +
    ggplot2::theme(legend.position = "bottom")
}

# The listed token stands in the middle, and each token around it is coloured by its own value.
plot_top_passages <- function(data, tokens, by, context, width = 72) {
  data$entry <- factor(seq_len(nrow(data)), rev(seq_len(nrow(data))))
  offsets <- seq_len(ncol(context)) - (ncol(context) + 1) / 2
  top <- stats::ave(abs(data$value), data$unit, FUN = max)
  passage <- function(i) {
    own <- tokens[tokens$row == data$row[[i]], ]
    # Each token of a character that has several shows all of it.
    own$token[c(FALSE, diff(own$end) %in% 0)] <- ""
    places <- if (by == "word") match(own$word, unique(stats::na.omit(own$word))) else own$position
    pieces <- split(own, factor(places, data$position[[i]] + offsets))
    label <- truncated(vapply(pieces, joined_tokens, ""), 20)
    size <- pmax(nchar(label, "width"), 1) * (vapply(pieces, nrow, 1L) > 0)
    follows <- c(FALSE, diff(vapply(pieces, \(piece) piece$word[1], 1)) %in% 0)
    x <- cumsum(size + !follows) - size / 2
    x <- x - x[offsets == 0]
    shown <- data.frame(label, size, x, value = context[i, ] / top[[i]], is_listed = offsets == 0)
    shown[c("entry", "panel")] <- data[i, c("entry", "panel")]
    shown[size > 0 & abs(x) + size / 2 <= width / 2, ]
  }
  shown <- do.call(rbind, lapply(seq_len(nrow(data)), passage))
  ends <- c(-1, 1) * (width + 1) / 2
  tiles <- ggplot2::aes(width = .data$size + 0.3, fill = .data$value)
  words <- ggplot2::aes(label = .data$label, fontface = 1 + .data$is_listed)
  ggplot2::ggplot(shown, ggplot2::aes(.data$x, .data$entry)) +
    ggplot2::geom_tile(tiles, height = 0.85) +
    ggplot2::geom_text(words, family = "mono", size = 2.8) +
    ggplot2::facet_grid(panel ~ ., scales = "free_y", space = "free_y") +
    ggplot2::scale_x_continuous(NULL, breaks = NULL, limits = ends, expand = 0) +
    ggplot2::scale_y_discrete(NULL, labels = \(i) plain_labels(data$label[as.integer(i)], 14)) +
    ggplot2::scale_fill_gradient2(
      "Share of the largest listed value",
      low = "#6BAED6", high = "#FB8C3C", na.value = "grey90", n.breaks = 3
    ) +
    ggplot2::labs(caption = if (anyNA(shown$value)) "Grey: a first token, which is left out.") +
    theme_layers() +
    ggplot2::theme(legend.position = "bottom", strip.text.y = ggplot2::element_text(angle = 0))
}

# `peaks` has each unit's place, as shares of the picture's height and width.
peak_rings <- function(data, pictures, peaks, is_cropped) {
  sizes <- 0.94 * vapply(pictures, fitted_size, c(0, 0))
  data$x <- data$x + (peaks[, 2] - 0.5) * sizes[1, ]
  data$y <- data$y - (peaks[, 1] - 0.5) * sizes[2, ]
  ring <- function(colour, stroke) {
    ggplot2::geom_point(
      ggplot2::aes(y = .data$y), data[!is.na(data$x), ],
      shape = 1, size = 4.5, colour = colour, stroke = stroke
    )
  }
  whole <- "\nThey are off if the model saw a crop; give `model` to show that."
  caption <- paste0("Rings mark where the listed value is.", if (!is_cropped) whole)
  list(ring("black", 1.6), ring("yellow", 0.8), ggplot2::labs(caption = caption))
}

plot_top_photos <- function(data, pictures, peaks, is_cropped) {
  across <- min(max(data$rank), if (nlevels(data$panel) == 1) 5 else 9)
  data$x <- (data$rank - 1) %% across
  data$y <- -1.3 * ((data$rank - 1) %/% across)
  place <- function(pixels, i) {
    picture_layer(pixels, data[i, "panel", drop = FALSE], c(data$x[[i]], data$y[[i]]), 0.94)
  }
  label <- paste0(plain_labels(basename(data$label), 110 %/% max(across, 4)), "\n")
  data$label <- paste0(label, signif(data$value, 3))
  ggplot2::ggplot(data, ggplot2::aes(.data$x, .data$y - 0.49, label = .data$label)) +
    Map(place, pictures, seq_along(pictures)) +
    (if (!is.null(peaks)) peak_rings(data, pictures, peaks, is_cropped)) +
    ggplot2::geom_text(vjust = 1, size = 2.4, lineheight = 0.9) +
    ggplot2::facet_grid(panel ~ ., switch = "y") +
    ggplot2::coord_equal(
      xlim = c(-0.5, across - 0.5), ylim = c(min(data$y) - 0.9, 0.5), expand = FALSE, clip = "off"
    ) +
    theme_pictures() +
    ggplot2::theme(strip.text.y.left = ggplot2::element_text(angle = 90))
}

plot_top_values <- function(data) {
  labels <- stats::setNames(plain_labels(data$label, 28), seq_len(nrow(data)))
  data$entry <- factor(names(labels), rev(names(labels)))
  ggplot2::ggplot(data, ggplot2::aes(.data$value, .data$entry)) +
    ggplot2::geom_col(fill = ink, width = 0.7) +
    ggplot2::facet_wrap(~panel, scales = "free") +
    ggplot2::scale_y_discrete(NULL, labels = labels) +
    ggplot2::labs(x = "Value", caption = "If the rows are pictures, `input` shows them.") +
    theme_layers()
}
