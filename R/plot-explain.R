#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_attribution <- function(object, row = NULL, ...) {
  values <- on_input(object)
  tokens <- text_tiles(object, values)
  is_along <- if (is.null(attr(object, "groups"))) {
    attr(object, "kind") == "sound"
  } else { # by the many places of one axis, such as times
    attr(object, "kind") %in% c("array", "sound") && ncol(object) > 20 && is_numbered(object)
  }
  by_column <- is.matrix(object) && is.matrix(values) && is.null(tokens) && !is_along
  most <- if (by_column) nrow(object) else if (is.matrix(values) && is.null(tokens)) 4 else 12
  rows <- shown_rows(object, row, most)
  titles <- in_order(make.unique(shorten(explained_titles(object)[rows], 44)))
  plot <- if (!is.null(tokens)) {
    plot_coloured_text(values, tokens[tokens$row %in% rows, ], rows, titles)
  } else if (by_column) {
    plot_columns(object, rows)
  } else if (is.matrix(values)) {
    plot_signal(object, values, rows, titles)
  } else {
    plot_maps(values, attr(object, "image"), rows, titles, signed = TRUE, object)
  }
  baseline <- attr(object, "baseline", exact = TRUE)
  if (isTRUE(attr(object, "norm", exact = TRUE)) && !is.null(plot$scales$get_scales("fill"))) {
    sizes <- ggplot2::scale_fill_gradient("Size of slopes", low = "#6A51A300", high = "#6A51A3")
    plot <- suppressMessages(plot + sizes) # which speak neither for nor against the target
  }
  plot + ggplot2::labs(
    title = paste(c(method_title(object), attr(object, "layer")), collapse = " at "),
    caption = if (!is.null(baseline)) paste("Baseline:", gsub("`", "", baseline))
  )
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_cam <- function(object, row = NULL, ...) {
  rows <- shown_rows(object, row, if (is.matrix(object)) 4 else 12)
  titles <- in_order(make.unique(explained_titles(object)[rows]))
  plot <- if (is.matrix(object)) plot_signal_map else \(...) plot_maps(..., marked = object)
  layer <- attr(object, "layer")
  plot(unclass(object), attr(object, "image"), rows, titles) +
    ggplot2::scale_fill_viridis_c(method_title(object), option = "inferno", limits = c(0, 1)) +
    if (!is.null(layer)) ggplot2::labs(caption = paste("Layer:", layer))
}

is_numbered <- function(x) !anyNA(suppressWarnings(as.numeric(colnames(x))))

shown_rows <- function(x, row, most, call = rlang::caller_env()) {
  chosen_rows(row %||% utils::head(seq_len(nrow(x)), most), nrow(x), rownames(x), call)
}

channel_axis <- function(names, shape) {
  unnamed <- which(is.na(names))
  c(
    which(names %in% c("channel", "feature")), unnamed[shape[unnamed] == 1],
    if (length(names) > 3) intersect(2, unnamed)
  )[1]
}

# Summed over the channels. An occluded window gives each of them the whole change, so there it is
# the mean. The regions of a picture are painted with their groups' values.
on_input <- function(x) {
  groups <- attr(x, "groups", exact = TRUE)
  if (attr(x, "kind") == "picture" && length(dim(groups)) == 4) {
    pixels <- asplit(groups, channel_axis(attr(x, "cell_axes"), dim(groups)))
    if (all(vapply(pixels, identical, TRUE, pixels[[1]]))) {
      return(array(x[cbind(c(slice.index(pixels[[1]], 1)), c(pixels[[1]]))], dim(pixels[[1]])))
    }
  }
  channel <- channel_axis(axes(x)[[1]], dim(x))
  values <- array(x, dim(x), dimnames(x))
  if (is.matrix(x) || is.na(channel)) {
    return(values)
  }
  last <- aperm(values, c(seq_along(dim(x))[-channel], channel))
  (if (attr(x, "method") == "occlusion") rowMeans else rowSums)(last, dims = length(dim(x)) - 1)
}

# The tokens or words that the values lie along, if any, with those at which the score is read.
text_tiles <- function(x, values) {
  tokens <- attr(x, "token_table", exact = TRUE)
  read <- which(attr(x, "read_at", exact = TRUE) == 1, arr.ind = TRUE)
  read <- if (length(read) > 0) paste(read[, 1], read[, 2])
  if (!is.null(attr(x, "words", exact = TRUE))) {
    number <- function(word) match(word, unique(word[!is.na(word)]))
    places <- paste(tokens$row, stats::ave(tokens$word, tokens$row, FUN = number))
    read <- places[paste(tokens$row, tokens$position) %in% read]
    tokens <- word_lines(x)
  } else if (is.null(tokens) || !"token" %in% axes(x)[[1]]) {
    return(NULL)
  }
  tokens$is_read <- paste(tokens$row, tokens$position) %in% read
  if (identical(dim(values)[-1], max(tokens$position))) tokens
}

# Channels that were occluded together have the same numbers, and get one line.
plot_signal <- function(object, sums, rows, titles) {
  channel <- channel_axis(axes(object)[[1]], dim(object))
  if (!is.matrix(object) && attr(object, "kind") == "array" && dim(object)[[channel]] > 1) {
    values <- aperm(unclass(object), c(1, channel, 5 - channel))[rows, , , drop = FALSE]
    differ <- any(apply(values, c(1, 3), stats::sd) > 0, na.rm = TRUE)
    if (attr(object, "method") != "occlusion" || differ) {
      return(plot_channels(values, titles))
    }
  }
  plot_along_signal(sums[rows, , drop = FALSE], titles, attr(object, "rate"))
}

# The outline of the box or the region that is explained in one row, on a picture of this size.
outline <- function(marked, row, size, title) {
  box <- attr(marked, "box", exact = TRUE)[row, ]
  region <- attr(marked, "region", exact = TRUE)
  if (is.null(box) && is.null(region)) {
    return(NULL)
  }
  sides <- if (is.null(box)) {
    region_borders(plane(region, row) >= max(region[row, , ], na.rm = TRUE) / 2)
  } else {
    box <- pmin(pmax(box, 0), 1)
    corners <- data.frame(x = box[c(1, 3, 3, 1)], y = box[c(2, 2, 4, 4)])
    cbind(corners, xend = corners$x[c(2:4, 1)], yend = corners$y[c(2:4, 1)])
  }
  sides[] <- Map(`*`, sides, c(size[[2]], -size[[1]]))
  ends <- ggplot2::aes(.data$x, .data$y, xend = .data$xend, yend = .data$yend)
  ggplot2::geom_segment(
    ends, cbind(sides, panel = title),
    colour = "#00B050", linewidth = 0.7, lineend = "square", inherit.aes = FALSE
  )
}

# Where a mask changes from one cell to the next, in shares of its width and height.
region_borders <- function(mask) {
  across <- which(diff(rbind(FALSE, mask, FALSE)) != 0, arr.ind = TRUE) - 1
  down <- which(diff(rbind(FALSE, t(mask), FALSE)) != 0, arr.ind = TRUE) - 1
  data.frame(
    x = c(across[, 2], down[, 1]) / ncol(mask), y = c(across[, 1], down[, 2]) / nrow(mask),
    xend = c(across[, 2] + 1, down[, 1]) / ncol(mask),
    yend = c(across[, 1], down[, 2] + 1) / nrow(mask)
  )
}

# `values` is [row, height, width] or [row, slice, height, width]; `image` has channels second.
plot_maps <- function(values, image, rows, titles, signed = FALSE, marked = NULL) {
  rank <- length(dim(values))
  check_plottable(rank %in% 3:4, "Only signals, pictures and volumes can be drawn.")
  slices <- if (rank == 4) evenly(seq_len(ncol(values)), max(12 %/% length(rows), 3))
  panels <- expand.grid(slice = slices %||% NA, number = seq_along(rows))
  panels$title <- in_order(paste0(
    titles[panels$number], if (rank == 4) paste("\nslice", panels$slice)
  ))
  one <- function(slice, number, title) {
    map <- plane(values, rows[[number]], slice)
    picture <- if (length(dim(image)) == rank + 1) backdrop(image, rows[[number]], slice, signed)
    size <- dim(picture %||% map)
    c(overlay(map, picture, title), list(mark = outline(marked, rows[[number]], size, title)))
  }
  each <- Map(one, panels$slice, panels$number, panels$title)
  opacity <- if (is.null(attr(marked, "groups"))) "" else "B0" # lest a region hide its picture
  data <- do.call(rbind, lapply(each, `[[`, "data"))
  ggplot2::ggplot(data, ggplot2::aes(.data$x, .data$y, fill = .data$value)) +
    lapply(each, `[[`, "layer") +
    ggplot2::geom_raster(alpha = if (signed) NA else 0.55) +
    lapply(each, `[[`, "mark") +
    ggplot2::facet_wrap(~panel) +
    (if (signed) scale_fill_signed("Attribution", data$value, TRUE, TRUE, opacity)) +
    ggplot2::coord_equal(expand = FALSE) +
    theme_pictures()
}

# The last two axes of an array, at the given places on the others, without any padding.
plane <- function(x, ...) {
  at <- as.list(stats::na.omit(c(...)))
  found <- matrix(do.call(`[`, c(list(x), at, TRUE, TRUE)), utils::tail(dim(x), 2)[[1]])
  found[rowSums(!is.na(found)) > 0, colSums(!is.na(found)) > 0, drop = FALSE]
}

# Under signed colours a picture is pale and grey, so that its own reds and blues cannot mislead.
backdrop <- function(image, row, slice, pale) {
  channels <- lapply(if (ncol(image) >= 3) 1:3 else c(1, 1, 1), \(i) plane(image, row, i, slice))
  pixels <- array(pmin(pmax(unlist(channels), 0), 1), c(dim(channels[[1]]), 3))
  if (pale) array(0.45 + 0.55 * rowMeans(pixels, dims = 2), dim(pixels)) else pixels
}

# A map is stretched to its picture's size.
overlay <- function(map, picture, title) {
  size <- dim(picture %||% map)[1:2]
  centres <- function(axis) (seq_len(dim(map)[[axis]]) - 0.5) * size[[axis]] / dim(map)[[axis]]
  data <- expand.grid(y = -centres(1), x = centres(2), panel = title)
  layer <- if (!is.null(picture)) ggplot2::annotation_raster(picture, 0, size[[2]], -size[[1]], 0)
  if (!is.null(layer)) layer$data <- data.frame(panel = title)
  list(data = cbind(data, value = as.double(map)), layer = layer)
}

plot_coloured_text <- function(values, tokens, rows, titles) {
  tokens$value <- values[cbind(tokens$row, tokens$position)]
  is_dark <- abs(tokens$value) > 0.7 * max(abs(tokens$value), na.rm = TRUE)
  tokens$ink <- ifelse(is_dark %in% TRUE, "white", "black")
  frame <- ggplot2::geom_tile(
    ggplot2::aes(width = .data$size - 0.3), function(tiles) tiles[tiles$is_read, ],
    height = 0.85, fill = NA, colour = "black", linewidth = 0.5
  )
  note <- ggplot2::labs(subtitle = "The score is read at the framed token.")
  plot_text(tokens, titles[match(tokens$row, rows)]) +
    (if (any(tokens$is_read)) list(frame, note)) +
    scale_fill_signed("Attribution", tokens$value)
}

signed_bars <- function(values, ...) {
  fill <- ifelse(values > 0, signed_colours[["high"]], signed_colours[["low"]])
  ggplot2::geom_col(fill = fill[!is.na(values)], data = function(data) data[!is.na(values), ], ...)
}

plot_columns <- function(object, rows, most = 20) {
  values <- unclass(object)[rows, , drop = FALSE]
  columns <- utils::head(order(-colMeans(abs(values), na.rm = TRUE)), most)
  input <- attr(object, "input")[rows, columns, drop = FALSE]
  labels <- cell_labels(object, rows[[1]])[columns]
  if (length(rows) == 1 && !is.null(input)) {
    labels <- paste(labels, "=", vapply(input, format, "", digits = 3))
  }
  data <- expand.grid(row = rows, column = in_order(make.unique(shorten(labels))))
  data$value <- as.double(values[, columns])
  data$se <- as.double(attr(object, "se", exact = TRUE)[rows, columns] %||% 0)
  has_errors <- length(rows) == 1 && any(data$se > 0, na.rm = TRUE)
  ends <- ggplot2::aes(xmin = .data$value - .data$se, xmax = .data$value + .data$se)
  titles <- explained_titles(object)[rows]
  classes <- unique(attr(object, "target")[rows])
  subtitle <- c(
    if (length(rows) == 1) titles,
    if (length(rows) > 1 && length(classes) == 1) paste("For", sub("^.*: ", "", titles[[1]])),
    if (length(classes) > 1) "Rows are explained for different classes; `target` sets one",
    if (has_errors) "Bars are one standard error",
    if (ncol(object) > most) paste("The", most, "largest of", ncol(object))
  )
  ggplot2::ggplot(data, ggplot2::aes(.data$value, .data$column)) +
    ggplot2::geom_vline(xintercept = 0, colour = "grey60") +
    (if (length(rows) == 1) signed_bars(data$value, width = 0.7) else swarm(data, input)) +
    (if (has_errors) ggplot2::geom_errorbar(ends, width = 0.3, na.rm = TRUE)) +
    ggplot2::scale_y_discrete(NULL, limits = rev(levels(data$column))) +
    ggplot2::labs(x = "Attribution", subtitle = in_lines(paste(subtitle, collapse = ". "), 54)) +
    ggplot2::guides(x = ggplot2::guide_axis(check.overlap = TRUE)) +
    theme_layers()
}

# Points of nearly equal value are stacked around their column's line, without random numbers.
swarm <- function(data, input) {
  percentile <- function(own) {
    if (!is.numeric(own) && !is.logical(own)) {
      return(rep(NA_real_, length(own)))
    }
    100 * (rank(own, na.last = "keep") - 0.5) / sum(!is.na(own))
  }
  data$percentile <- unlist(lapply(input, percentile), use.names = FALSE) %||% NA_real_
  level <- function(own) {
    is_few <- !is.numeric(own) && !is.logical(own) && length(unique(own)) <= 6
    if (is_few) as.character(own) else rep(NA, length(own))
  }
  data$level <- unlist(lapply(input, level), use.names = FALSE) %||% NA
  data <- data[is.finite(data$value), ]
  bin <- paste(data$column, round(60 * data$value / max(abs(data$value), 1e-30)))
  place <- stats::ave(data$value, bin, FUN = function(own) seq_along(own) - (length(own) + 1) / 2)
  widest <- stats::ave(abs(place), data$column, FUN = function(own) max(own, 5))
  data$height <- nlevels(data$column) + 1 - as.integer(data$column) + 0.4 * place / widest
  has_categories <- anyNA(data$percentile) && !all(is.na(data$percentile))
  list(
    ggplot2::geom_blank(),
    ggplot2::geom_point(
      ggplot2::aes(y = .data$height, colour = .data$percentile), data,
      size = if (max(data$row) > 500) 0.5 else 1.2
    ),
    if (!all(is.na(data$level))) {
      ggplot2::geom_text(
        ggplot2::aes(label = token_labels(.data$level), group = .data$level),
        stats::aggregate(value ~ column + level, data, stats::median),
        size = 2.8, fontface = "bold", position = ggplot2::position_dodge(0.8, orientation = "y")
      )
    },
    ggplot2::scale_colour_viridis_c(
      paste0("Percentile of\nthe value", if (has_categories) "\n(grey: a category\nor missing)"),
      limits = c(0, 100), na.value = "grey55",
      guide = if (all(is.na(data$percentile))) "none" else "colourbar"
    )
  )
}
