#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_stats <- function(object, ...) ggplot2::autoplot(as.data.frame(object), ...)

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_stats_table <- function(object, type = "lines", layer = NULL, ...) {
  check_that(isTRUE(type %in% c("lines", "hist")), '"lines" or "hist"', type, "type", environment())
  check_plottable(nrow(object) > 0, "No step has been recorded yet.")
  check_layers_known(layer, unique(object$layer))
  if (type == "hist") {
    return(plot_histograms(object, layer %||% evenly(unique(object$layer), 12)))
  }
  plot_moments(object[object$layer %in% (layer %||% object$layer), ])
}

plot_moments <- function(rows) {
  titles <- c(mean = "Mean", sd = "SD", near_zero = "Share near zero", grad_norm = "Gradient norm")
  titles <- titles[names(titles) %in% names(rows)]
  data <- data.frame(
    step = rows$step,
    layer = in_order(rows$layer),
    measure = in_order(rep(unname(titles), each = nrow(rows))),
    value = unlist(rows[names(titles)], use.names = FALSE)
  )
  data$value[!is.finite(data$value)] <- NA
  geom <- if (length(unique(rows$step)) > 1) ggplot2::geom_line else ggplot2::geom_point
  ggplot2::ggplot(data, ggplot2::aes(.data$step, .data$value, colour = .data$layer)) +
    geom(na.rm = TRUE) +
    ggplot2::facet_wrap(~measure, ncol = 1, scales = "free_y") +
    ggplot2::scale_colour_viridis_d(
      "Layer",
      end = 0.9, breaks = evenly(levels(data$layer), 12), labels = shorten
    ) +
    ggplot2::labs(x = "Step", y = NULL) +
    ggplot2::theme_minimal()
}

plot_histograms <- function(rows, layers, call = rlang::caller_env()) {
  histogram <- attr(rows, "histogram")
  check_plottable(!is.null(histogram), "No histograms were kept; record with `hist = TRUE`.", call)
  wanted <- histogram$layer %in% layers & histogram$step %in% rows$step
  counts <- histogram$counts[wanted, , drop = FALSE]
  used <- range(which(colSums(counts) > 0), (ncol(counts) + 1) %/% 2)
  bins <- used[[1]]:used[[2]]
  data <- data.frame(
    step = histogram$step[wanted],
    layer = in_order(histogram$layer[wanted]),
    bin = rep(bins, each = nrow(counts)),
    share = as.vector(counts[, bins] / pmax(rowSums(counts), 1))
  )
  ggplot2::ggplot(data, ggplot2::aes(.data$step, .data$bin, fill = .data$share)) +
    ggplot2::geom_raster() +
    ggplot2::facet_wrap(~layer, labeller = ggplot2::as_labeller(shorten)) +
    scale_y_bins(histogram$edges) +
    ggplot2::scale_fill_viridis_c("Share", transform = "sqrt", n.breaks = 3) +
    ggplot2::coord_cartesian(expand = FALSE) +
    ggplot2::labs(x = "Step") +
    theme_layers()
}

# Bins are drawn equally high, and labelled at round edges.
scale_y_bins <- function(edges) {
  if (edges[[1]] == 0) {
    marks <- which(edges %% 2 == 0)
    return(ggplot2::scale_y_continuous("Value", breaks = marks - 0.5, labels = edges[marks]))
  }
  marks <- c(-1e4, -100, -1, -0.01, 0.01, 1, 100, 1e4)
  finite <- which(is.finite(edges))
  places <- stats::approx(edges[finite], finite - 0.5, marks)$y
  ggplot2::scale_y_continuous(
    "Value",
    breaks = c(places, length(edges) / 2), labels = sprintf("%g", c(marks, 0))
  )
}
