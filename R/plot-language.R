#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_surprisal <- function(object, row = NULL, ...) {
  base <- attr(object, "base") %||% NA
  title <- paste0("Surprisal", c(" in bits", " in nats", "")[match(base, c(2, exp(1)), 3)])
  if ("text" %in% names(object)) {
    return(plot_totals(lines_of(object, row %||% utils::head(object$row, 30)), title))
  }
  data <- lines_of(object, row %||% utils::head(unique(object$row), 4))
  text <- data[["word"]] %||% data[["token"]]
  text[is.na(text)] <- "NA"
  data$place <- in_order(seq_along(text))
  titles <- (data[["name"]] %||% paste("row", data$row))[!duplicated(data$row)]
  data$panel <- factor(data$row, unique(data$row), make.unique(plain_labels(titles, 70)))
  is_crowded <- max(table(data$panel)) * max(nchar(token_labels(text))) > 40
  ggplot2::ggplot(data, ggplot2::aes(.data$place, .data$surprisal)) +
    ggplot2::geom_col(fill = ink, na.rm = TRUE) +
    ggplot2::facet_wrap(~panel, ncol = 1, scales = "free_x") +
    ggplot2::scale_x_discrete(
      NULL,
      breaks = function(all) evenly(all, 50),
      labels = function(at) token_labels(text[as.integer(at)]),
      guide = ggplot2::guide_axis(angle = if (is_crowded) 90 else 0, check.overlap = TRUE)
    ) +
    ggplot2::labs(y = title) +
    theme_plain() +
    ggplot2::theme(panel.grid.major.x = ggplot2::element_blank())
}

plot_totals <- function(data, title) {
  data$label <- make.unique(plain_labels(data[["name"]] %||% data$text, 50))
  data$label <- factor(data$label, rev(data$label))
  ggplot2::ggplot(data, ggplot2::aes(.data$surprisal, .data$label)) +
    ggplot2::geom_col(fill = ink, na.rm = TRUE) +
    ggplot2::labs(x = title, y = NULL) +
    theme_plain()
}

lines_of <- function(table, row, call = rlang::caller_env()) {
  known <- if (is.character(row)) table[["name"]] else if (is.numeric(row)) table$row
  check_that(length(row) > 0 && all(row %in% known), "among the result's rows", row, "row", call)
  as.data.frame(table)[known %in% row, ]
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_lens <- function(object, row = NULL, ...) {
  data <- lines_of(object, row %||% object$row[[1]])
  check_that(all(data$row == data$row[[1]]), "one row", row, "row", environment())
  name <- if (is.null(data[["name"]])) data$row[[1]] else plain_labels(data$name[[1]], 24)
  data <- data[!duplicated(data[c("layer", "position")]), ]
  # More cells than these could not be read on a page.
  layers <- unique(data$layer)
  positions <- sort(unique(data$position))
  left_out <- c(
    if (any(object$row != data$row[[1]])) paste0("Row ", name, "; `row` chooses another."),
    if (length(positions) > 14) paste("The last 14 of", length(positions), "positions."),
    if (length(layers) > 24) paste("24 of", length(layers), "layers.")
  )
  data <- data[data$layer %in% evenly(layers, 24) & data$position %in% utils::tail(positions, 14), ]
  data$layer <- in_order(data$layer)
  places <- data[!duplicated(data$position), ]
  by_rank <- isTRUE(attr(object, "target"))
  room <- 96 %/% nrow(places)
  text <- token_labels(sub("^ (?=\\S)", "", data$token, perl = TRUE), Inf)
  text <- ifelse(nchar(text) > room, paste0(substr(text, 1, room - 1), "-"), text)
  data$label <- if (by_rank) data$rank else text
  fitting <- pmin(64 / nlevels(data$layer), 230 / nrow(places) / nchar(data$label))
  data$size <- squished(fitting, c(2.5, 3.2))
  worst <- max(data$rank, 10, na.rm = TRUE)
  data$shade <- if (by_rank) data$rank else data$probability
  data$is_light <- if (by_rank) data$rank < worst^0.4 else data$probability > 0.6
  fill <- if (by_rank) {
    ggplot2::scale_fill_viridis_c(
      "Rank",
      transform = "log10", direction = -1, limits = c(1, worst), breaks = 100^(0:2)
    )
  } else {
    ggplot2::scale_fill_viridis_c("Probability", limits = 0:1, breaks = 0:2 / 2)
  }
  ggplot2::ggplot(data, ggplot2::aes(factor(.data$position), .data$layer)) +
    ggplot2::geom_tile(ggplot2::aes(fill = .data$shade)) +
    ggplot2::geom_text(
      ggplot2::aes(
        label = .data$label, size = I(.data$size),
        colour = I(ifelse(.data$is_light, "black", "white"))
      ),
      na.rm = TRUE
    ) +
    ggplot2::scale_x_discrete(
      "After the token",
      labels = stats::setNames(token_labels(places$given), places$position),
      guide = ggplot2::guide_axis(angle = if (nrow(places) > 5) 45 else 0)
    ) +
    scale_y_layers(title = common_path(layers), labels = \(all) sub(".*[.]", "", all)) +
    fill +
    ggplot2::labs(
      caption = in_lines(left_out),
      title = if (by_rank) paste0("The rank of '", data$token[[1]], "'") else "The likeliest token"
    ) +
    theme_layers() +
    theme_legend_below()
}

common_path <- function(layers) toString(unique(sub("[.][^.]*$", "", layers)))

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_contributions <- function(object, row = NULL, ...) {
  data <- lines_of(object, row %||% object$row)
  data <- data[data$part %in% c("head", "mlp"), ]
  check_plottable(nrow(data) > 0, "There are no heads or MLPs to draw.")
  data$column <- ifelse(data$part == "mlp", "MLP", data$head)
  data$value <- stats::ave(data$contribution, data$layer, data$column)
  data <- data[!duplicated(data[c("layer", "column")]), ]
  heads <- sort(unique(data$head))
  data$column <- factor(data$column, c(heads, "MLP"), c(paste0("H", heads - 1), "MLP"))
  data$layer <- in_order(sub("(\\.[0-9]+)[.:][^0-9]*$", "\\1", data$layer))
  blocks <- sub("(H|MLP).*", "", data[["label"]] %||% NA)
  if (!anyNA(blocks) && length(unique(blocks)) == nlevels(data$layer)) {
    data$layer <- in_order(blocks)
  }
  plot_around_zero(data, "layer", "Contribution") +
    ggplot2::scale_x_discrete("Head", guide = ggplot2::guide_axis(angle = 90)) +
    scale_y_layers()
}

plot_around_zero <- function(data, y, title) {
  ggplot2::ggplot(data, ggplot2::aes(.data$column, .data[[y]], fill = .data$value)) +
    ggplot2::geom_tile() +
    scale_fill_signed(title, data$value) +
    theme_layers()
}
