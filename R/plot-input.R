#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_model_input <- function(object, row = NULL, ...) {
  previews <- attr(object, "previews")
  tokens <- attr(object, "token_table", exact = TRUE)
  values <- flat_arrays(unclass(object))[[1]]
  if (length(previews) == 0 && is.null(tokens)) {
    rows <- as_positions(row %||% seq_len(nrow(values)), nrow(values), "row")
    flat <- matrix(aperm(values), nrow(values), byrow = TRUE)[rows, , drop = FALSE]
    return(plot_heat_map(flat, rownames(values)[rows] %||% rows, NULL, "Row"))
  }
  count <- if (length(previews) > 0) length(previews) else max(tokens$row)
  most <- if (length(previews) > 0) 4 else 12
  rows <- as_positions(row %||% seq_len(min(count, most)), count, "row")
  names <- attr(object, "row_names")[rows] %||% paste("row", rows)
  titles <- in_order(make.unique(shorten(names, 22)))
  if (length(previews) == 0) {
    plot_token_tiles(tokens[tokens$row %in% rows, ], rows, titles)
  } else if (is.null(previews[[1]]$envelope)) {
    plot_crops(previews[rows], titles)
  } else {
    plot_waves(previews[rows], titles)
  }
}

# The width and height of pixels that are fitted into a square of side 1.
fitted_size <- function(pixels) dim(pixels)[2:1] / max(dim(pixels)[1:2])

picture_layer <- function(pixels, panel, centre = c(0, 0), side = 1) {
  low <- centre - side * fitted_size(pixels) / 2
  high <- 2 * centre - low
  layer <- ggplot2::annotation_raster(pixels, low[[1]], high[[1]], low[[2]], high[[2]], TRUE)
  layer$data <- panel
  layer
}

plot_crops <- function(previews, titles) {
  stages <- in_order(c("Original", "Given"))
  panel <- function(i, stage) data.frame(picture = titles[i], stage = stages[stage])
  layers <- function(preview, i) {
    list(
      picture_layer(preview$original, panel(i, 1)),
      if (!is.null(preview$given)) picture_layer(preview$given, panel(i, 2))
    )
  }
  box <- function(preview, i) {
    ends <- (as.double(preview$box) - 0.5) * fitted_size(preview$original) * c(1, -1)
    cbind(panel(i, 1), left = ends[[1]], top = ends[[2]], right = ends[[3]], bottom = ends[[4]])
  }
  boxes <- do.call(rbind, Map(box, previews, seq_along(previews)))
  frame <- ggplot2::aes(
    xmin = .data$left, xmax = .data$right, ymin = .data$bottom, ymax = .data$top
  )
  ggplot2::ggplot(boxes, frame) +
    Map(layers, previews, seq_along(previews)) +
    ggplot2::geom_rect(fill = NA, colour = "black", linewidth = 1.2) +
    ggplot2::geom_rect(fill = NA, colour = "#FDE725", linewidth = 0.6) +
    ggplot2::facet_grid(stage ~ picture, switch = "y") +
    ggplot2::coord_cartesian(xlim = c(-0.51, 0.51), ylim = c(-0.51, 0.51), expand = FALSE) +
    ggplot2::labs(caption = "The frame marks the part that is kept.") +
    theme_pictures() +
    ggplot2::theme(aspect.ratio = 1, strip.text.y.left = ggplot2::element_text(angle = 90))
}

plot_waves <- function(previews, titles) {
  wave <- function(preview, title) {
    ends <- preview$envelope
    time <- (seq_len(nrow(ends)) - 0.5) / nrow(ends) * preview$seconds
    data.frame(sound = title, time = time, low = ends[, 1], high = ends[, 2])
  }
  data <- do.call(rbind, Map(wave, previews, titles))
  ggplot2::ggplot(data, ggplot2::aes(.data$time, ymin = .data$low, ymax = .data$high)) +
    ggplot2::geom_ribbon(fill = ink, colour = ink, linewidth = 0.2) +
    ggplot2::facet_wrap(~sound, ncol = 1) +
    ggplot2::labs(x = "Seconds", y = "Amplitude") +
    theme_layers()
}

plot_token_tiles <- function(tokens, rows, titles) {
  tokens$value <- names(token_kinds)[2 - is.na(tokens$start)]
  plot_text(tokens, titles[match(tokens$row, rows)]) +
    ggplot2::scale_fill_manual("Token", values = token_kinds)
}

token_kinds <- c(`Added by the tokenizer` = "grey88", `Of the text` = "#BFE3EF")
