#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_graph <- function(object, ...) {
  rlang::check_installed("igraph", "to lay out a graph.")
  drawing <- attr(object, "drawing")
  placed <- place_graph(drawing$boxes, drawing$links)
  boxes <- placed$boxes
  boxes$kind <- factor(node_kinds[boxes$kind], unique(node_kinds))
  size <- min(3.2, 85 / nrow(boxes))
  text <- function(mapping, x, ...) ggplot2::geom_text(mapping, x = x, size = size, ...)
  ggplot2::ggplot(boxes, ggplot2::aes(.data$x, .data$y)) +
    block_layers(boxes, size) +
    ggplot2::geom_path(
      ggplot2::aes(group = .data$link, colour = .data$kind), placed$paths,
      linewidth = 0.6, linejoin = "round"
    ) +
    ggplot2::geom_point(ggplot2::aes(fill = .data$kind), shape = 21, size = size) +
    text(ggplot2::aes(label = shorten(.data$label, 50)), 0.24, hjust = 0) +
    text(ggplot2::aes(label = .data$shape), 0.99, hjust = 1, colour = "grey40") +
    ggplot2::scale_fill_manual("Node", values = node_colours) +
    ggplot2::scale_colour_manual("Edge", values = c(Flow = "grey35", Skip = "#D55E00")) +
    ggplot2::coord_cartesian(c(-0.08, 1), c(-nrow(boxes) - 0.6, -0.4), expand = FALSE) +
    ggplot2::labs(caption = paste0("From the top down, at depth ", drawing$depth, ".")) +
    theme_pictures() +
    ggplot2::theme(legend.position = "bottom")
}

node_kinds <- c(
  module = "Module", operation = "Operation", input = "Input or output", output = "Input or output"
)
node_colours <- c(Module = "#31688E", Operation = "#FDE725", `Input or output` = "white")

# Each node has a line of its own, so that no labels collide. Sugiyama's layout gives the lanes.
place_graph <- function(boxes, links) {
  own <- seq_len(nrow(boxes))
  graph <- igraph::make_graph(c(rbind(links$from, links$to)), n = nrow(boxes))
  extended <- igraph::layout_with_sugiyama(graph, layers = own, attributes = "none")$extd_graph
  places <- igraph::graph_attr(extended, "layout")
  x <- 0.2 - 0.2 * (places[, 1] - min(places[, 1])) / max(diff(range(places[, 1])), 2)
  y <- places[, 2] - max(places[, 2]) - 1
  link <- as.integer(igraph::edge_attr(extended, "orig"))
  points <- c(t(igraph::as_edgelist(extended)))
  paths <- unique(data.frame(link = rep(link, each = 2), point = points))
  skips <- is_skip(graph, links) | links$to - links$from > 2
  paths$kind <- ifelse(skips, "Skip", "Flow")[paths$link]
  paths[c("x", "y")] <- list(x[paths$point], y[paths$point])
  list(boxes = cbind(boxes, x = x[own], y = y[own]), paths = paths[order(paths$link, -paths$y), ])
}

# There is a longer way between its ends.
is_skip <- function(graph, links) {
  reaches <- is.finite(igraph::distances(graph, mode = "out"))
  rowSums(reaches[links$from, , drop = FALSE] & t(reaches)[links$to, , drop = FALSE]) > 2
}

block_layers <- function(boxes, size) {
  runs <- rle(ifelse(is.na(boxes$block), "", boxes$block))
  last <- cumsum(runs$lengths)
  bands <- data.frame(top = runs$lengths - last - 0.55, bottom = -last - 0.45)
  bands$times <- paste0("\u00d7", sub(" .*", "", runs$values))
  bands <- bands[nzchar(runs$values), ]
  edges <- ggplot2::aes(xmin = -0.08, xmax = 1, ymin = .data$bottom, ymax = .data$top)
  middle <- ggplot2::aes(-0.075, (.data$top + .data$bottom) / 2, label = .data$times)
  if (nrow(bands) > 0) {
    list(
      ggplot2::geom_rect(edges, bands, fill = "grey93", inherit.aes = FALSE),
      ggplot2::geom_text(middle, bands, hjust = 0, size = size, fontface = "bold")
    )
  }
}
