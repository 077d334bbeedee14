#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_layer_info <- function(object, ...) {
  innermost <- c(diff(object$depth) <= 0 | object$call[-1] == 0, TRUE)
  object$layer <- paste0(object$layer, call_suffix(object))
  object$output_bytes[!innermost] <- 0
  rows <- object[innermost | object$params > 0 | object$macs > 0, ]
  measures <- c("Parameters", "MACs", "Output (bytes)")
  data <- data.frame(
    layer = in_order(rows$layer),
    measure = in_order(rep(measures, each = nrow(rows))),
    value = c(rows$params, rows$macs, rows$output_bytes)
  )
  ggplot2::ggplot(data, ggplot2::aes(.data$value, .data$layer)) +
    ggplot2::geom_col(fill = ink, width = if (nrow(rows) > 80) 1 else 0.8) +
    ggplot2::facet_wrap(~measure, nrow = 1, scales = "free_x") +
    ggplot2::scale_x_continuous(NULL, labels = count_text, breaks = zero_and_round_top) +
    scale_y_layers(if (nrow(rows) > 24) costliest(rows, 26)) +
    theme_layers() +
    ggplot2::theme(strip.clip = "off", axis.text = ggplot2::element_text(size = 7.5))
}

zero_and_round_top <- function(ends) unique(c(0, max(Filter(\(at) at <= ends[[2]], pretty(ends)))))

# The costliest layers that are far enough apart for their labels.
costliest <- function(rows, room) {
  share <- function(x) x / max(x, 1)
  chosen <- integer()
  for (i in order(-share(rows$macs) - share(rows$params), -rows$output_bytes)) {
    if (all(abs(chosen - i) >= nrow(rows) / room)) chosen <- c(chosen, i)
  }
  rows$layer[sort(chosen)]
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_diff <- function(object, ...) {
  moved <- rowsum(object$distance^2, object$layer, reorder = FALSE)
  size <- rowsum(object$norm^2, object$layer, reorder = FALSE)
  data <- data.frame(layer = in_order(rownames(moved)), change = as.vector(sqrt(moved / size)))
  data$change[moved == 0] <- 0
  ggplot2::ggplot(data, ggplot2::aes(.data$change, .data$layer)) +
    ggplot2::geom_col(fill = ink, width = if (nrow(data) > 80) 1 else 0.8) +
    ggplot2::labs(x = "Distance moved, as a share of the norm") +
    scale_y_layers() +
    theme_layers()
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_losses <- function(object, log = NULL, ...) {
  names <- setdiff(names(object), c("epoch", "batch", "rows"))
  check_plottable(length(names) > 0, "There is no loss to plot; give the Runner one.")
  data <- data.frame(
    step = seq_len(nrow(object)),
    name = in_order(rep(names, each = nrow(object))),
    loss = unlist(object[names], use.names = FALSE)
  )
  data <- data[!(startsWith(as.character(data$name), "valid_") & is.na(data$loss)), ]
  are_positive <- all(data$loss > 0, na.rm = TRUE)
  log <- as_flag(log %||% (are_positive && spans_magnitudes(data$loss, TRUE)), "log")
  by_epoch <- data[startsWith(as.character(data$name), "valid_"), ]
  ggplot2::ggplot(data, ggplot2::aes(.data$step, .data$loss, colour = .data$name)) +
    ggplot2::geom_line(show.legend = length(names) > 1) +
    (if (nrow(by_epoch) > 0) ggplot2::geom_point(data = by_epoch, na.rm = TRUE)) +
    (if (log) ggplot2::scale_y_log10()) +
    ggplot2::scale_colour_manual("Loss", values = distinct_colours(length(names))) +
    scale_x_counts("Batch") +
    ggplot2::labs(y = if (log) "Loss (log scale)" else "Loss") +
    theme_plain()
}
