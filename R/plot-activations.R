#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_activations <- function(object, layer = NULL, row = 1, units = NULL, ...) {
  if (is.null(layer)) {
    return(plot_distributions(flat_arrays(object)))
  }
  known <- c(unclass(object), flat_arrays(object))
  check_layers_known(as_string(layer), unique(names(known)))
  values <- flat_arrays(known[[layer]], layer)[[1]]
  rank <- length(dim(values))
  check_plottable(rank %in% 1:4, "Only values of up to four dimensions can be drawn.")
  row <- as_row(row, values)
  if (!is.null(units) && rank < 4) {
    as_positions(units, if (rank == 3) dim(values)[[3]] else NCOL(values))
  }
  tokens <- text_tokens(object, layer, row)
  grid <- attr(object, "patch_grids", exact = TRUE)[[layer]]
  plot <- switch(rank,
    plot_heat_map(as.matrix(values), rownames(values), units, "Row"),
    plot_heat_map(values, rownames(values), units, "Row"),
    if (is.null(grid)) {
      plot_tokens(values, row, tokens, units, attr(object, "axes")[[layer]])
    } else {
      plot_patches(values, row, units, grid)
    },
    plot_feature_maps(values, row, units, attr(object, "axes")[[layer]], tokens)
  )
  name <- rownames(values)[row] %||% paste("row", row)
  plot + ggplot2::labs(title = if (rank > 2) paste0(layer, ", ", name) else layer)
}

# A decoder's tokens are not those of the text.
text_tokens <- function(object, layer, row) {
  table <- attr(object, "token_table", exact = TRUE)
  if (identical(attr(object, "axes")[[layer]][2], "word") && !is.null(table)) {
    own <- table[table$row == row, ]
    return(vapply(split(own, own$word), joined_tokens, ""))
  }
  if (!layer %in% attr(object, "own_tokens")) attr(object, "tokens")[row][[1]]
}

plot_distributions <- function(arrays) {
  probabilities <- c(low = 0.01, q1 = 0.25, median = 0.5, q3 = 0.75, high = 0.99)
  quantiles <- function(values) {
    stats::quantile(as.double(values[is.finite(values)]), probabilities, names = FALSE)
  }
  data <- as.data.frame(t(vapply(arrays, quantiles, probabilities)))
  data$layer <- in_order(names(arrays))
  thickness <- min(2.5, 80 / nrow(data))
  ggplot2::ggplot(data, ggplot2::aes(y = .data$layer)) +
    ggplot2::geom_linerange(
      ggplot2::aes(xmin = .data$low, xmax = .data$high),
      colour = "grey65", linewidth = min(0.6, thickness), na.rm = TRUE
    ) +
    ggplot2::geom_linerange(
      ggplot2::aes(xmin = .data$q1, xmax = .data$q3),
      colour = ink, linewidth = thickness, na.rm = TRUE
    ) +
    ggplot2::geom_point(ggplot2::aes(x = .data$median), size = 0.7 * thickness, na.rm = TRUE) +
    scale_x_values(max(abs(c(data$low, data$high, 0)), na.rm = TRUE)) +
    ggplot2::labs(x = "Median, middle half, and 1% to 99%") +
    scale_y_layers() +
    theme_layers()
}

# One large layer must not flatten all the others.
scale_x_values <- function(largest) {
  if (largest < 30) {
    return(ggplot2::scale_x_continuous())
  }
  powers <- evenly(10^(0:ceiling(log10(largest))), 5)
  ggplot2::scale_x_continuous(
    transform = "asinh", breaks = c(-rev(powers), 0, powers), labels = function(x) sprintf("%g", x)
  )
}

plot_feature_maps <- function(values, row, units, axes = NULL, tokens = NULL, noun = "channel") {
  by_head <- identical(unlist(axes)[2], "head")
  maps <- array(values[row, , , ], dim(values)[-1])
  if (identical(unlist(axes)[4], "channel")) {
    maps <- aperm(maps, c(3, 1, 2))
  }
  is_real <- !is.na(maps) | is.nan(maps)
  maps <- maps[, apply(is_real, 2, any), apply(is_real, 3, any), drop = FALSE]
  spread <- apply(maps, 1, function(map) stats::var(as.double(map)))
  units <- units %||% sort(utils::head(order(spread, decreasing = TRUE), 16))
  data <- expand.grid(channel = units, y = seq_len(dim(maps)[[2]]), x = seq_len(dim(maps)[[3]]))
  data$value <- as.double(maps[as_positions(units, nrow(maps)), , ])
  data$panel <- in_order(paste(if (by_head) "head" else noun, data$channel))
  plot <- ggplot2::ggplot(data, ggplot2::aes(.data$x, .data$y, fill = .data$value)) +
    ggplot2::geom_raster() +
    ggplot2::facet_wrap(~panel) +
    scale_fill_values(data$value)
  if (!by_head) {
    upright <- list(ggplot2::scale_y_reverse(), ggplot2::coord_equal(expand = FALSE))
    return(plot + upright + theme_pictures())
  }
  places <- seq_len(ncol(maps))
  shown <- evenly(places, 24 %/% floor(sqrt(length(units))))
  labels <- if (length(tokens) == length(places)) token_labels(tokens) else places
  titles <- tools::toTitleCase(unlist(axes)[3:4])
  plot +
    ggplot2::scale_y_reverse(titles[[1]], breaks = shown, labels = labels[shown]) +
    ggplot2::scale_x_continuous(titles[[2]], breaks = evenly(unique(data$x), 3)) +
    ggplot2::coord_cartesian(expand = FALSE) +
    theme_layers() +
    ggplot2::theme(axis.text = ggplot2::element_text(size = 7))
}

# `grid` is the height, the width, and the number of tokens before the patches.
plot_patches <- function(values, row, units, grid) {
  patches <- values[row, grid[[3]] + seq_len(grid[[1]] * grid[[2]]), ]
  maps <- aperm(array(patches, c(grid[2:1], dim(values)[[3]], 1)))
  others <- ncol(values) - grid[[1]] * grid[[2]]
  plot_feature_maps(maps, 1, units, noun = "unit") +
    ggplot2::labs(caption = paste0(
      "On the ", grid[[1]], " by ", grid[[2]], " patches",
      if (others > 0) paste0(", without ", others, " other token", if (others > 1) "s"), "."
    ))
}

# The most extreme 1% share the end colours, where they would wash out the rest.
scale_fill_values <- function(values) {
  ends <- stats::quantile(values[is.finite(values)], c(0, 0.005, 0.995, 1), names = FALSE)
  inner <- ends[[3]] - ends[[2]]
  clips <- length(values) >= 200 && isTRUE(inner > 0 && inner < 0.7 * (ends[[4]] - ends[[1]]))
  ggplot2::scale_fill_viridis_c(
    paste0("Value", if (clips) "\n(the extreme 1%\nare clipped)"),
    limits = if (clips) ends[2:3], oob = squished
  )
}

plot_tokens <- function(values, row, tokens, units, axes) {
  values <- array(values[row, , ], dim(values)[-1])
  padding <- rowSums(!is.na(values) | is.nan(values)) == 0
  values <- values[!padding, , drop = FALSE]
  labelled <- length(tokens) == nrow(values)
  down <- if (is.character(axes) && !is.na(axes[2])) tools::toTitleCase(axes[[2]]) else "Position"
  down <- if (labelled && down == "Position") "Token" else down
  across <- if (down == "Channel") "Position" else "Unit"
  plot_heat_map(values, if (labelled) tokens, units, down, across)
}

plot_heat_map <- function(values, labels, units, title, across = "Unit") {
  units <- units %||% seq_len(ncol(values))
  rows <- seq_len(nrow(values))
  data <- expand.grid(row = rows, column = seq_along(units))
  data$value <- as.double(values[, units])
  shown <- spaced(rows, 24)
  columns <- evenly(seq_along(units), 9)
  ggplot2::ggplot(data, ggplot2::aes(.data$column, .data$row, fill = .data$value)) +
    ggplot2::geom_raster() +
    ggplot2::scale_x_continuous(across, breaks = columns, labels = units[columns]) +
    ggplot2::scale_y_reverse(
      title,
      breaks = shown, labels = plain_labels((labels %||% rows)[shown], 28),
      guide = ggplot2::guide_axis(check.overlap = TRUE)
    ) +
    scale_fill_values(data$value) +
    ggplot2::coord_cartesian(expand = FALSE) +
    theme_layers()
}
