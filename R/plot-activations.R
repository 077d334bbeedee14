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
  row <- as_positions(as_count(row), nrow(values), "row")
  if (!is.null(units)) {
    as_positions(units, if (rank == 3) dim(values)[[3]] else NCOL(values))
  }
  plot <- switch(rank,
    plot_heat_map(as.matrix(values), rownames(values), units, "Row"),
    plot_heat_map(values, rownames(values), units, "Row"),
    plot_tokens(values, row, text_tokens(object, layer, row), units),
    plot_feature_maps(values, row, units, attr(object, "axes")[[layer]])
  )
  name <- rownames(values)[row] %||% paste("row", row)
  plot + ggplot2::labs(title = if (rank > 2) paste0(layer, ", ", name) else layer)
}

# A decoder's tokens are not those of the text.
text_tokens <- function(object, layer, row) {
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
    ggplot2::labs(x = "Value: median, middle half, and 1% to 99%") +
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

plot_feature_maps <- function(values, row, units, axes = NULL) {
  by_head <- identical(unlist(axes)[2], "head")
  maps <- array(values[row, , , ], dim(values)[-1])
  spread <- apply(maps, 1, function(map) stats::var(as.double(map)))
  units <- units %||% sort(utils::head(order(spread, decreasing = TRUE), 16))
  data <- expand.grid(channel = units, y = seq_len(dim(maps)[[2]]), x = seq_len(dim(maps)[[3]]))
  data$value <- as.double(maps[units, , ])
  ggplot2::ggplot(data, ggplot2::aes(.data$x, .data$y, fill = .data$value)) +
    ggplot2::geom_raster() +
    ggplot2::facet_wrap(~ in_order(paste(if (by_head) "head:" else "channel:", channel))) +
    scale_fill_values(data$value) +
    ggplot2::scale_y_reverse() +
    if (by_head) {
      list(ggplot2::labs(x = axes[[4]], y = axes[[3]]), ggplot2::theme_minimal())
    } else {
      list(ggplot2::coord_equal(expand = FALSE), theme_pictures())
    }
}

# The most extreme 1% share the end colours, since a few outliers would wash out the rest.
scale_fill_values <- function(values) {
  limits <- stats::quantile(values[is.finite(values)], c(0.005, 0.995), names = FALSE)
  ggplot2::scale_fill_viridis_c(
    NULL,
    limits = if (isTRUE(limits[[1]] < limits[[2]])) limits,
    oob = squished
  )
}

plot_tokens <- function(values, row, tokens, units) {
  values <- array(values[row, , ], dim(values)[-1])
  padding <- rowSums(!is.na(values) | is.nan(values)) == 0
  values <- values[!padding, , drop = FALSE]
  labelled <- length(tokens) == nrow(values)
  plot_heat_map(values, if (labelled) tokens, units, if (labelled) "Token" else "Position")
}

plot_heat_map <- function(values, labels, units, title) {
  units <- units %||% seq_len(ncol(values))
  rows <- seq_len(nrow(values))
  data <- expand.grid(row = rows, column = seq_along(units))
  data$value <- as.double(values[, units])
  shown <- evenly(rows, 40)
  columns <- evenly(seq_along(units), 9)
  ggplot2::ggplot(data, ggplot2::aes(.data$column, .data$row, fill = .data$value)) +
    ggplot2::geom_raster() +
    ggplot2::scale_x_continuous("Unit", breaks = columns, labels = units[columns]) +
    ggplot2::scale_y_reverse(title, breaks = shown, labels = shorten((labels %||% rows)[shown])) +
    scale_fill_values(data$value) +
    ggplot2::coord_cartesian(expand = FALSE) +
    theme_layers()
}
