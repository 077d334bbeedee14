#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_stats <- function(object, ...) ggplot2::autoplot(as.data.frame(object), ...)

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_stats_table <- function(object, type = "lines", layer = NULL, log = NULL, ...) {
  check_that(isTRUE(type %in% c("lines", "hist")), '"lines" or "hist"', type, "type", environment())
  check_plottable(nrow(object) > 0, "No step has been recorded yet.")
  check_layers_known(layer, unique(object$layer))
  if (type == "hist") {
    return(plot_histograms(object, layer %||% evenly(unique(object$layer), 12)))
  }
  plot_moments(object[object$layer %in% (layer %||% object$layer), ], log)
}

# A mean passes through zero, so for it only a spike counts.
spans_magnitudes <- function(values, is_signed = FALSE) {
  sizes <- abs(values[is.finite(values) & values != 0])
  length(sizes) > 1 && max(sizes) > 100 * (if (is_signed) stats::median else min)(sizes)
}

# A log scale on both sides of zero. Panels share one scale, so those with a log scale are drawn
# `lift` higher, where the breaks and labels tell them from the share near zero.
log_panels <- function(values, lift = 1000) {
  sizes <- c(abs(values[is.finite(values) & values != 0]), 1)
  unit <- 10^floor(log10(stats::quantile(sizes, 0.05, names = FALSE)))
  place <- function(value) lift + asinh(value / unit)
  value <- function(place) sinh(place - lift) * unit
  breaks <- function(limits) {
    if (!isTRUE(limits[[2]] > 2)) {
      return(pretty(limits, 3))
    }
    powers <- 10^(log10(unit * 10):ceiling(log10(max(sizes, unit * 10))))
    round <- place(c(-rev(powers), 0, powers))
    round <- round[round >= limits[[1]] & round <= limits[[2]]]
    if (length(round) < 2) {
      return(place(pretty(value(limits), 3)))
    }
    round[seq(1, length(round), by = ceiling(length(round) / 5))]
  }
  labels <- function(at) sprintf("%g", ifelse(at > 2, signif(value(at), 6), at))
  scale <- ggplot2::scale_y_continuous(
    breaks = breaks, labels = labels, minor_breaks = NULL,
    guide = ggplot2::guide_axis(check.overlap = TRUE)
  )
  list(place = place, scale = scale)
}

plot_moments <- function(rows, log = NULL) {
  titles <- c(mean = "Mean", sd = "SD", near_zero = "Share near zero", grad_norm = "Gradient norm")
  titles <- titles[names(titles) %in% names(rows)]
  sized <- names(titles) != "near_zero"
  is_wide <- Map(spans_magnitudes, rows[names(titles)[sized]], names(titles)[sized] == "mean")
  log <- as_flag(log %||% any(unlist(is_wide)), "log")
  titles[sized & log] <- paste(titles[sized & log], "(log scale)")
  data <- data.frame(
    step = rows$step,
    layer = in_order(rows$layer),
    measure = in_order(rep(unname(titles), each = nrow(rows))),
    value = unlist(rows[names(titles)], use.names = FALSE)
  )
  data$value[!is.finite(data$value)] <- NA
  geom <- if (length(unique(rows$step)) > 1) ggplot2::geom_line else ggplot2::geom_point
  on_log <- rep(sized & log, each = nrow(rows))
  axis <- if (log) log_panels(data$value[on_log])
  data$height <- if (log) ifelse(on_log, axis$place(data$value), data$value) else data$value
  ggplot2::ggplot(data, ggplot2::aes(.data$step, .data$height, colour = .data$layer)) +
    geom(na.rm = TRUE) +
    axis$scale +
    ggplot2::facet_wrap(~measure, ncol = 1, scales = "free_y") +
    ggplot2::scale_colour_viridis_d(
      "Layer",
      end = 0.9, breaks = evenly(levels(data$layer), 12), labels = shorten
    ) +
    scale_x_counts("Step") +
    ggplot2::labs(y = NULL) +
    theme_plain()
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
    scale_x_counts("Step", 3) +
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
    breaks = c(places, length(edges) / 2), labels = sprintf("%g", c(marks, 0)),
    guide = ggplot2::guide_axis(check.overlap = TRUE)
  )
}
