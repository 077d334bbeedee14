#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_edges <- function(object, n = 30, ...) {
  check_columns(object, c("from", "to", "effect"))
  check_plottable(nrow(object) > 0, "There are no edges to draw.")
  edges <- utils::head(as.data.frame(object)[order(-abs(object$effect)), ], as_count(n))
  edges[c("from", "to")] <- lapply(edges[c("from", "to")], as.character)
  check_distinct(edges[c("from", "to")])
  edges$into <- sub("[.][qkv]$", "", edges$to)
  kinds <- c("queries", "keys", "values", "MLP or output")
  strokes <- stats::setNames(c("42", "11", "6212", "solid"), kinds)
  part <- match(sub(".*[.]", "", edges$to), c("q", "k", "v"), 4)
  edges$kind <- factor(kinds[part], kinds)
  nodes <- placed_nodes(edges)
  edges[c("x", "y")] <- nodes[match(edges$from, nodes$name), c("x", "y")]
  edges[c("xend", "yend")] <- nodes[match(edges$into, nodes$name), c("x", "y")]
  edges$xend <- edges$xend + c(-0.02, 0, 0.02, 0)[part]
  names <- ggplot2::aes(label = .data$name)
  lines <- ggplot2::aes(
    xend = .data$xend, yend = .data$yend, linetype = .data$kind, linewidth = abs(.data$effect),
    colour = factor(.data$effect < 0, c(TRUE, FALSE), c("lowers the score", "raises the score"))
  )
  ggplot2::ggplot(nodes, ggplot2::aes(.data$x, .data$y)) +
    ggplot2::geom_segment(lines, edges[rev(seq_len(nrow(edges))), ], alpha = 0.75) +
    ggplot2::geom_label(names, size = min(3, 48 / max(nodes$y)), fill = "white") +
    ggplot2::scale_colour_manual(
      "Patching the edge",
      values = stats::setNames(signed_colours, c("lowers the score", "raises the score"))
    ) +
    ggplot2::scale_linetype_manual("Into", values = strokes) +
    ggplot2::scale_linewidth("Size of effect", range = c(0.2, 1.8), limits = c(0, NA)) +
    ggplot2::expand_limits(x = 0:1) +
    ggplot2::labs(
      title = paste("The", nrow(edges), "strongest edges"),
      subtitle = "From the input at the bottom to the output at the top"
    ) +
    theme_pictures()
}

# Each attention and MLP that has a node gets a level. Nodes lie near those that they are joined to.
placed_nodes <- function(edges) {
  name <- unique(c(edges$from, edges$into))
  block <- suppressWarnings(as.numeric(sub("^L([0-9]+).*", "\\1", name)))
  depth <- block + grepl("MLP", name) / 2
  depth[is.na(block)] <- ifelse(name[is.na(block)] == "input", -1, Inf)
  y <- match(depth, sort(unique(depth)))
  joined <- table(factor(edges$from, name), factor(edges$into, name))
  joined <- joined + t(joined)
  x <- seq_along(name)
  # A level's lone node is set aside, lest edges that skip the level run through it.
  aside <- ifelse(is.finite(block), 0.32 * sin(2.4 * y), 0)
  for (round in 1:6) {
    wanted <- as.vector(joined %*% x) / rowSums(joined)
    sizes <- stats::ave(y, y, FUN = length)
    places <- stats::ave(wanted, y, FUN = \(own) rank(own, ties.method = "first"))
    x <- (places - 0.5 + aside) / sizes
  }
  ends <- cbind(match(edges$from, name), match(edges$into, name))
  data.frame(name, x = if (length(x) <= 60) clear_of_edges(x, y, ends) else x, y)
}

# An edge that passes behind a node seems to end there, so each node in turn moves out of the way.
clear_of_edges <- function(x, y, ends) {
  share <- outer(-y[ends[, 1]], y, "+") / (y[ends[, 2]] - y[ends[, 1]]) # [edge, node]
  is_passed <- share > 0 & share < 1
  is_beside <- outer(y, y, "==") & upper.tri(diag(length(y)))
  start <- x
  cost <- function(x) {
    passing <- x[ends[, 1]] + share * (x[ends[, 2]] - x[ends[, 1]])
    hidden <- is_passed & abs(sweep(passing, 2, x)) < 0.08
    sum(hidden / sqrt(seq_len(nrow(ends)))) + 9 * sum(abs(outer(x, x, "-"))[is_beside] < 0.14) +
      0.1 * sum(abs(x - start))
  }
  for (node in rep(seq_along(x), 3)) {
    places <- c(x[[node]], seq(0, 1, 0.04))
    x[[node]] <- places[[which.min(vapply(places, \(at) cost(replace(x, node, at)), 1))]]
  }
  x
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_circuit <- function(object, ...) {
  check_columns(object, c("n", "kept", "kept_se"))
  data <- as.data.frame(object)
  check_distinct(unique(data[c("n", "kept")])$n)
  ends <- ggplot2::aes(ymin = .data$kept - .data$kept_se, ymax = .data$kept + .data$kept_se)
  ggplot2::ggplot(data, ggplot2::aes(.data$n, .data$kept)) +
    ggplot2::geom_hline(yintercept = 0:1, colour = "grey60") +
    (if (nrow(data) > 1) ggplot2::geom_line(colour = ink, alpha = 0.5, na.rm = TRUE)) +
    ggplot2::geom_linerange(ends, colour = ink, na.rm = TRUE) +
    ggplot2::geom_point(colour = ink, size = 2, na.rm = TRUE) +
    ggplot2::scale_x_continuous(
      "Edges kept",
      transform = "log1p", breaks = unique(data$n), labels = commas,
      guide = ggplot2::guide_axis(check.overlap = TRUE)
    ) +
    ggplot2::labs(
      y = "Kept, from source (0) to x (1)", title = "How much the circuit keeps",
      subtitle = reference_scores(object),
      caption = if (!all(is.na(data$kept_se))) "Bars: one standard error over rows."
    ) +
    theme_plain() +
    ggplot2::theme(panel.grid.minor = ggplot2::element_blank())
}
