#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_similarity <- function(object, ...) {
  if (nrow(object) == 1 && ncol(object) > 1) {
    object <- t(object)
  }
  data <- as.data.frame(object)
  data[c("x", "y")] <- lapply(data[c("x", "y")], in_order)
  level <- attr(object, "level")
  is_profile <- ncol(object) == 1 || (ncol(object) <= 3 && !is.null(level))
  sides <- plain_labels(attr(object, "made_by", exact = TRUE) %||% c("x", "y"), 40)
  plot <- if (is_profile) plot_similarity_profile(data, sides) else plot_similarity_map(data, sides)
  plot + ggplot2::labs(
    title = similarity_title(object),
    subtitle = paste0(
      commas(attr(object, "rows")), " rows",
      if (is_profile && !is.null(level)) paste0("; ", 100 * level, "% bootstrap intervals")
    )
  )
}

# Several models have their names on their panels.
side_title <- function(side, models) if (all(models == "")) side

plot_similarity_profile <- function(data, sides) {
  data <- with_models(data, data$x)
  ends <- if (!is.null(data$lower)) c("lower", "upper")
  ggplot2::ggplot(data, ggplot2::aes(.data$similarity, .data$layer, group = .data$y)) +
    ggplot2::geom_vline(xintercept = 0, colour = "grey60") +
    along_layers(data, ends, if (nlevels(data$y) > 1) "y", side_title(sides[[1]], data$model)) +
    ggplot2::labs(x = paste("Similarity to", sides[[2]]))
}

plot_similarity_map <- function(data, sides) {
  data <- with_models(data, data$x)
  data$other <- model_of(data$y)
  lowest <- min(0, data$similarity, na.rm = TRUE)
  numbers <- ggplot2::aes(
    label = sub("0.", ".", sprintf("%.2f", round(.data$similarity, 2) + 0), fixed = TRUE),
    colour = I(ifelse(.data$similarity > (1 + lowest) / 2, "black", "white"))
  )
  ggplot2::ggplot(data, ggplot2::aes(.data$y, .data$x, fill = .data$similarity)) +
    ggplot2::geom_raster() +
    model_panels(data, if (any(data$other != "")) "other", "free") +
    (if (max(nlevels(data$x), nlevels(data$y)) <= 13) {
      ggplot2::geom_text(numbers, size = 2.4, na.rm = TRUE)
    }) +
    ggplot2::scale_fill_viridis_c("Similarity", limits = c(lowest, 1), na.value = "grey80") +
    ggplot2::scale_x_discrete(
      side_title(sides[[2]], data$other),
      breaks = \(layers) spaced(layers, 24), labels = \(y) shorten(without_model(y), 24),
      guide = ggplot2::guide_axis(angle = 45)
    ) +
    scale_y_layers(NULL, side_title(sides[[1]], data$model), most = 20, labels = without_model) +
    ggplot2::coord_cartesian(expand = FALSE) +
    theme_layers()
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_rdm <- function(object, layer = NULL, row = NULL, ...) {
  check_layers_known(layer, names(object))
  layers <- layer %||% evenly(names(object), 12)
  size <- attr(object[[1]], "Size")
  rows <- chosen_rows(row %||% evenly(seq_len(size), 200), size, attr(object[[1]], "Labels"))
  data <- expand.grid(y = seq_along(rows), x = seq_along(rows), layer = in_order(layers))
  cells <- lapply(unclass(object)[layers], cells_between, rows)
  is_lone <- length(layers) == 1
  percentile <- function(own) 100 * rank(own, na.last = "keep") / sum(!is.na(own))
  data$value <- unlist(if (is_lone) cells else lapply(cells, percentile), use.names = FALSE)
  across <- ceiling(sqrt(1.3 * length(layers)))
  room <- if (is_lone) 30 else 12 %/% sqrt(ceiling(length(layers) / across))
  shown <- spaced(seq_along(rows), room)
  labels <- plain_labels((attr(object[[1]], "Labels") %||% seq_len(size))[rows[shown]], 20)
  ggplot2::ggplot(data, ggplot2::aes(.data$x, .data$y, fill = .data$value)) +
    ggplot2::geom_raster() +
    ggplot2::facet_wrap(~layer, ncol = across, labeller = short_strips(72 %/% across)) +
    ggplot2::scale_fill_viridis_c(
      if (is_lone) "Distance" else "Percentile\nof distance\nin the layer",
      na.value = "grey80"
    ) +
    ggplot2::scale_x_continuous(
      NULL,
      breaks = if (is_lone) shown, labels = if (is_lone) labels,
      guide = ggplot2::guide_axis(angle = 90)
    ) +
    ggplot2::scale_y_reverse(
      NULL,
      breaks = shown, labels = labels, guide = ggplot2::guide_axis(check.overlap = TRUE)
    ) +
    ggplot2::coord_equal(expand = FALSE) +
    ggplot2::labs(
      title = paste("Dissimilarity by", attr(object[[1]], "method"), "distance"),
      caption = if (length(rows) < size) paste(length(rows), "of", commas(size), "rows")
    ) +
    theme_layers() +
    ggplot2::theme(panel.spacing.x = ggplot2::unit(0.5, "lines"))
}

# Of a `dist`, as a square matrix would list them, with `NA` on the diagonal.
cells_between <- function(distances, rows) {
  low <- as.double(outer(rows, rows, pmin))
  high <- as.double(outer(rows, rows, pmax))
  place <- (low - 1) * attr(distances, "Size") - low * (low - 1) / 2 + high - low
  unclass(distances)[replace(place, low == high, NA)]
}
