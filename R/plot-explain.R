#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_attribution <- function(object, row = NULL, ...) {
  kind <- attr(object, "kind")
  values <- over_channels(object)
  tokens <- attr(object, "token_table", exact = TRUE)
  has_text <- !is.null(tokens) && identical(dim(values)[-1], max(tokens$position)) &&
    "token" %in% axes(object)[[1]]
  by_column <- is.matrix(object) && !has_text && kind != "sound"
  most <- if (by_column) nrow(object) else if (is.matrix(values) && !has_text) 4 else 12
  rows <- shown_rows(object, row, most)
  titles <- in_order(make.unique(shorten(explained_titles(object)[rows], 44)))
  plot <- if (has_text) {
    plot_coloured_text(values, tokens[tokens$row %in% rows, ], rows, titles)
  } else if (by_column) {
    plot_columns(object, rows)
  } else if (is.matrix(values)) {
    plot_along_signal(values[rows, , drop = FALSE], titles, attr(object, "rate"))
  } else {
    plot_maps(values, attr(object, "image"), rows, titles, signed = TRUE)
  }
  baseline <- attr(object, "baseline", exact = TRUE)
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
  plot <- if (is.matrix(object)) plot_signal_map else plot_maps
  layer <- attr(object, "layer")
  plot(unclass(object), attr(object, "image"), rows, titles) +
    ggplot2::scale_fill_viridis_c(method_title(object), option = "inferno", limits = c(0, 1)) +
    if (!is.null(layer)) ggplot2::labs(caption = paste("Layer:", layer))
}

shown_rows <- function(x, row, most, call = rlang::caller_env()) {
  chosen_rows(row %||% utils::head(seq_len(nrow(x)), most), x, call)
}

# Summed. An occluded window gives each of its channels the whole change, so there it is the mean.
over_channels <- function(x) {
  names <- axes(x)[[1]]
  unnamed <- which(is.na(names))
  channel <- c(
    which(names %in% c("channel", "feature")), unnamed[dim(x)[unnamed] == 1],
    if (length(names) > 3) intersect(2, unnamed)
  )[1]
  if (is.matrix(x) || is.na(channel)) {
    return(array(x, dim(x)))
  }
  last <- aperm(array(x, dim(x)), c(seq_along(names)[-channel], channel))
  (if (attr(x, "method") == "occlusion") rowMeans else rowSums)(last, dims = length(names) - 1)
}

# `values` is [row, height, width] or [row, slice, height, width]; `image` has channels second.
plot_maps <- function(values, image, rows, titles, signed = FALSE) {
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
    overlay(map, picture, title)
  }
  each <- Map(one, panels$slice, panels$number, panels$title)
  data <- do.call(rbind, lapply(each, `[[`, "data"))
  ggplot2::ggplot(data, ggplot2::aes(.data$x, .data$y, fill = .data$value)) +
    lapply(each, `[[`, "layer") +
    ggplot2::geom_raster(alpha = if (signed) NA else 0.55) +
    ggplot2::facet_wrap(~panel) +
    (if (signed) scale_fill_signed("Attribution", data$value, clip = TRUE, clear = TRUE)) +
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
  plot_text(tokens, titles[match(tokens$row, rows)]) +
    scale_fill_signed("Attribution", tokens$value)
}

# At most `most` runs of places for each row, with `fn` of the values in each.
in_bins <- function(values, titles, fn, most = 400) {
  width <- ceiling(ncol(values) / most)
  bin <- (seq_len(ncol(values)) - 1) %/% width
  data <- expand.grid(place = (unique(bin) + 0.5) * width + 0.5, panel = titles)
  data$value <- as.double(apply(values, 1, function(own) tapply(own, bin, fn)))
  cbind(data, width = width)
}

plot_along_signal <- function(values, titles, rate) {
  data <- in_bins(values, titles, function(own) if (all(is.na(own))) NA else sum(own, na.rm = TRUE))
  unit <- 1 / (rate %||% 1)
  summed <- if (data$width[[1]] > 1) paste0(", summed over runs of ", data$width[[1]])
  ggplot2::ggplot(data, ggplot2::aes(.data$place * unit, .data$value)) +
    signed_bars(data$value, width = data$width[[1]] * unit) +
    ggplot2::facet_wrap(~panel, ncol = 1) +
    ggplot2::labs(
      x = if (is.null(rate)) "Position" else "Seconds", y = paste0("Attribution", summed)
    ) +
    theme_layers()
}

plot_signal_map <- function(values, image, rows, titles) {
  data <- in_bins(values[rows, , drop = FALSE], titles, mean)
  signal <- rowMeans(aperm(image[rows, , , drop = FALSE], c(1, 3, 2)), dims = 2)
  data[c("low", "high")] <- lapply(c(min, max), function(fn) in_bins(signal, titles, fn)$value)
  ggplot2::ggplot(data[!is.na(data$value), ], ggplot2::aes(.data$place)) +
    ggplot2::geom_raster(ggplot2::aes(y = 0.5, fill = .data$value), alpha = 0.8) +
    ggplot2::geom_ribbon(
      ggplot2::aes(ymin = .data$low, ymax = .data$high),
      fill = "#BFE3EF", colour = "#BFE3EF", linewidth = 0.4
    ) +
    ggplot2::facet_wrap(~panel, ncol = 1) +
    ggplot2::scale_y_continuous("Signal", breaks = NULL) +
    ggplot2::coord_cartesian(expand = FALSE) +
    ggplot2::labs(x = "Position") +
    theme_layers()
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
  titles <- explained_titles(object)[rows]
  classes <- unique(attr(object, "target")[rows])
  subtitle <- c(
    if (length(rows) == 1) titles,
    if (length(rows) > 1 && length(classes) == 1) paste("For", sub("^.*: ", "", titles[[1]])),
    if (length(classes) > 1) "Rows are explained for different classes; `target` sets one",
    if (ncol(object) > most) paste("The", most, "largest of", ncol(object))
  )
  ggplot2::ggplot(data, ggplot2::aes(.data$value, .data$column)) +
    ggplot2::geom_vline(xintercept = 0, colour = "grey60") +
    (if (length(rows) == 1) signed_bars(data$value, width = 0.7) else swarm(data, input)) +
    ggplot2::scale_y_discrete(NULL, limits = rev(levels(data$column))) +
    ggplot2::labs(x = "Attribution", subtitle = paste(subtitle, collapse = ". ")) +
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
        ggplot2::aes(label = token_labels(.data$level)),
        stats::aggregate(value ~ column + level, data, stats::median),
        size = 2.8, fontface = "bold", check_overlap = TRUE
      )
    },
    ggplot2::scale_colour_viridis_c(
      paste0("Percentile of\nthe value", if (has_categories) "\n(grey: a category\nor missing)"),
      limits = c(0, 100), na.value = "grey55",
      guide = if (all(is.na(data$percentile))) "none" else "colourbar"
    )
  )
}
