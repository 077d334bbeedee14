#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_attention <- function(object, layer = NULL, row = 1, heads = NULL, ...) {
  layer <- if (is.numeric(layer)) {
    names(object)[[as_positions(as_count(layer), length(object), "layer")]]
  } else {
    as_string(layer %||% names(object)[[length(object)]])
  }
  layer <- c(intersect(paste0(layer, ":pattern"), names(object)), layer)[[1]]
  check_layers_known(layer, names(object))
  values <- object[[layer]]
  row <- as_row(row, values)
  heads <- as_positions(heads %||% utils::head(seq_len(ncol(values)), 16), ncol(values), "heads")
  weights <- array(values[row, heads, , ], c(length(heads), dim(values)[3:4]))
  dimnames(weights) <- list(paste("head", heads), NULL, NULL)
  plot_weights(weights, object, attr(object, "sides")[[layer]], row) +
    ggplot2::labs(title = paste0(layer, ", ", rownames(values)[row] %||% paste("row", row)))
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_rollout <- function(object, row = 1, ...) {
  row <- as_row(row, object)
  weights <- array(object[row, , ], c(1, dim(object)[-1]))
  dimnames(weights) <- list(rownames(object)[row] %||% paste("row", row), NULL, NULL)
  plot_weights(weights, object, attr(object, "sides")[[1]], row) +
    ggplot2::labs(title = "Attention rollout")
}

# `weights` is [panel, query, key].
plot_weights <- function(weights, result, sides, row) {
  present <- !is.na(weights[1, , , drop = FALSE])
  weights <- weights[, apply(present, 2, any), apply(present, 3, any), drop = FALSE]
  image <- attr(result, "images")[row][[1]]
  if (identical(sides[2], "patches") && !is.null(image)) {
    return(plot_over_picture(weights, image, attr(result, "patches"), sides[[1]] == "patches"))
  }
  labels <- function(side, size) {
    known <- switch(side %||% "other",
      text = attr(result, "tokens"),
      decoder = attr(result, "decoder_tokens")
    )[row][[1]]
    if (length(known) == size) token_labels(known) else seq_len(size)
  }
  plot_queries_by_keys(weights, labels(sides[1], ncol(weights)), labels(sides[2], dim(weights)[3]))
}

weights_table <- function(weights) {
  panels <- in_order(rownames(weights))
  data <- expand.grid(panel = panels, y = seq_len(dim(weights)[2]), x = seq_len(dim(weights)[3]))
  cbind(data, weight = as.double(weights))
}

plot_queries_by_keys <- function(weights, queries, keys) {
  columns <- ceiling(sqrt(nrow(weights)))
  steps <- ceiling(dim(weights)[-1] / 150)
  if (any(steps > 1)) {
    first <- function(labels, step) labels[seq(1, length(labels), by = step)]
    coarse <- in_blocks(weights, steps)
    return(
      plot_queries_by_keys(coarse, first(queries, steps[[1]]), first(keys, steps[[2]])) +
        ggplot2::labs(caption = paste0("Means over ", steps[[1]], " by ", steps[[2]], " cells."))
    )
  }
  shown <- function(labels, most) {
    spaced(seq_along(labels), if (is.numeric(labels)) 4 else most)
  }
  down <- shown(queries, 36 %/% ceiling(nrow(weights) / columns))
  across <- shown(keys, 56 %/% columns)
  size <- if (columns > 2) 6 else if (max(dim(weights)[-1]) > 24) 8 else 10
  ggplot2::ggplot(weights_table(weights), ggplot2::aes(.data$x, .data$y, fill = .data$weight)) +
    ggplot2::geom_raster() +
    ggplot2::facet_wrap(~panel, ncol = columns) +
    ggplot2::scale_x_continuous("Key", breaks = across, labels = keys[across]) +
    ggplot2::scale_y_reverse("Query", breaks = down, labels = queries[down]) +
    ggplot2::scale_fill_viridis_c("Weight", limits = c(0, NA)) +
    ggplot2::coord_cartesian(expand = FALSE) +
    theme_plain() +
    ggplot2::theme(
      panel.grid = ggplot2::element_blank(),
      axis.text = ggplot2::element_text(size = size),
      axis.text.x = ggplot2::element_text(angle = 90, hjust = 1, vjust = 0.5)
    )
}

in_blocks <- function(weights, steps) {
  means <- function(x, step) {
    block <- (seq_len(nrow(x)) - 1) %/% step
    t(rowsum(x, block) / as.vector(table(block)))
  }
  panels <- lapply(asplit(weights, 1), function(one) means(means(one, steps[[1]]), steps[[2]]))
  found <- aperm(array(unlist(panels), c(dim(panels[[1]]), length(panels))), c(3, 1, 2))
  `rownames<-`(found, rownames(weights))
}

plot_over_picture <- function(weights, image, patches, is_self) {
  has_class <- is_self && patches$before > 0
  keys <- patches$before + seq_len(patches$height * patches$width)
  by_patch <- apply(weights[, if (has_class) 1 else TRUE, keys, drop = FALSE], c(1, 3), mean)
  maps <- array(by_patch / apply(by_patch, 1, max), c(nrow(weights), patches$width, patches$height))
  data <- weights_table(`rownames<-`(aperm(maps, c(1, 3, 2)), rownames(weights)))
  ggplot2::ggplot(data, ggplot2::aes(.data$x, -.data$y, fill = .data$weight)) +
    ggplot2::annotation_raster(image, 0.5, patches$width + 0.5, -patches$height - 0.5, -0.5) +
    ggplot2::geom_raster(alpha = 0.6, interpolate = TRUE) +
    ggplot2::facet_wrap(~panel) +
    ggplot2::scale_fill_viridis_c("Share of the\ntop weight", option = "inferno", limits = 0:1) +
    ggplot2::coord_equal(expand = FALSE) +
    ggplot2::labs(subtitle = if (has_class) "From the class token" else "The mean of all queries") +
    theme_pictures()
}
