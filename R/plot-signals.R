# At most `most` runs of places for each row, with `fn` of the values in each.
in_bins <- function(values, titles, fn, most = 400) {
  width <- ceiling(ncol(values) / most)
  bin <- (seq_len(ncol(values)) - 1) %/% width
  data <- expand.grid(place = (unique(bin) + 0.5) * width + 0.5, panel = titles)
  data$value <- as.double(apply(values, 1, function(own) tapply(own, bin, fn)))
  cbind(data, width = width)
}

sum_present <- function(own) if (all(is.na(own))) NA else sum(own, na.rm = TRUE)

# The same for each channel of [row, channel, place].
in_bins_by_channel <- function(values, titles, fn) {
  channels <- dimnames(values)[[2]] %||% seq_len(ncol(values))
  channels <- in_order(make.unique(as.character(channels)))
  one <- function(n) cbind(in_bins(matrix(values[, n, ], nrow(values)), titles, fn), n = n)
  data <- do.call(rbind, lapply(seq_along(channels), one))
  cbind(data, channel = channels[data$n])
}

# Places are labelled by their names, such as times, if they have any.
scale_x_places <- function(names, title, rate = NULL) {
  if (!is.null(rate)) {
    seconds <- function(ends) pretty(ends / rate) * rate
    return(ggplot2::scale_x_continuous("Seconds", breaks = seconds, labels = \(at) at / rate))
  }
  title <- if (length(title) == 1 && nzchar(title)) title else "Position"
  if (is.null(names)) {
    return(ggplot2::scale_x_continuous(title))
  }
  times <- suppressWarnings(as.numeric(names))
  round_ones <- if (!anyNA(times)) which(round(times, 9) %in% round(pretty(times), 9))
  at <- if (length(round_ones) > 2) round_ones else evenly(seq_along(names), 6)
  ggplot2::scale_x_continuous(title, breaks = at, labels = truncated(names[at], 8))
}

attribution_title <- function(width) {
  paste0("Attribution", if (width > 1) paste0(", summed over runs of ", width))
}

# `values` is [row, place].
plot_along_signal <- function(values, titles, rate) {
  data <- in_bins(values, titles, sum_present)
  ggplot2::ggplot(data, ggplot2::aes(.data$place, .data$value)) +
    signed_bars(data$value, width = data$width[[1]]) +
    ggplot2::facet_wrap(~panel, ncol = 1) +
    scale_x_places(colnames(values), names(dimnames(values))[2], rate) +
    ggplot2::labs(y = attribution_title(data$width[[1]])) +
    theme_layers()
}

# `values` is [row, channel, place]. The channels' lines lie one under another, on one scale.
plot_channels <- function(values, titles) {
  data <- in_bins_by_channel(values, titles, sum_present)
  step <- signif(1.2 * max(abs(data$value), 1e-30, na.rm = TRUE), 2)
  lines <- ggplot2::aes(.data$place, .data$value / step - .data$n, group = .data$channel)
  title <- paste0(attribution_title(data$width[[1]]), ". The lines are ", step, " apart.")
  ggplot2::ggplot(data, lines) +
    ggplot2::geom_line(colour = ink, linewidth = 0.4, na.rm = TRUE) +
    ggplot2::facet_wrap(~panel) +
    scale_x_places(dimnames(values)[[3]], names(dimnames(values))[3]) +
    scale_y_channels(levels(data$channel), names(dimnames(values))[2]) +
    ggplot2::labs(subtitle = title) +
    theme_plain() +
    ggplot2::theme(panel.grid.minor = ggplot2::element_blank())
}

scale_y_channels <- function(channels, title) {
  ggplot2::scale_y_continuous(
    if (length(title) == 1 && nzchar(title)) title else "Channel",
    breaks = -seq_along(channels), labels = plain_labels(channels, 14),
    guide = ggplot2::guide_axis(check.overlap = TRUE)
  )
}

# A class map behind the signal, which is [row, channel, place] from 0 to 1.
plot_signal_map <- function(values, image, rows, titles) {
  data <- in_bins(values[rows, , drop = FALSE], titles, mean)
  signal <- image[rows, , , drop = FALSE]
  lines <- in_bins_by_channel(signal, titles, min)
  lines$high <- in_bins_by_channel(signal, titles, max)$value
  ends <- ggplot2::aes(
    ymin = 0.9 * .data$value - 0.45 - .data$n, ymax = 0.9 * .data$high - 0.45 - .data$n,
    group = .data$channel
  )
  heat <- ggplot2::aes(y = -(ncol(signal) + 1) / 2, fill = .data$value)
  ggplot2::ggplot(data[!is.na(data$value), ], ggplot2::aes(.data$place)) +
    ggplot2::geom_tile(heat, height = ncol(signal), width = data$width[[1]]) +
    ggplot2::geom_ribbon(
      ends, lines[!is.na(lines$value), ],
      fill = "#7FD0F0", colour = "#7FD0F0", linewidth = 0.4
    ) +
    ggplot2::facet_wrap(~panel, ncol = if (ncol(signal) <= 4) 1) +
    scale_x_places(dimnames(image)[[3]], names(dimnames(image))[3]) +
    scale_y_channels(levels(lines$channel), names(dimnames(image))[2]) +
    ggplot2::coord_cartesian(expand = FALSE) +
    theme_layers()
}
