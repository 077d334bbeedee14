#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_graph <- function(object, ...) {
  rlang::check_installed("igraph", "to lay out a graph.")
  drawing <- attr(object, "drawing")
  placed <- place_graph(drawing$boxes, drawing$links)
  boxes <- placed$boxes
  boxes$kind <- factor(node_kinds[boxes$kind], unique(node_kinds))
  boxes$text <- paste0(shorten(boxes$label, 48), "  ", boxes$shape)
  size <- min(3, 52 / max(-boxes$y))
  ggplot2::ggplot(boxes, ggplot2::aes(.data$x, .data$y)) +
    block_layers(boxes, range(placed$paths$x, boxes$x), size) +
    ggplot2::geom_path(
      ggplot2::aes(group = .data$link, colour = .data$kind), placed$paths,
      linewidth = 0.5, linejoin = "round"
    ) +
    ggplot2::geom_label(
      ggplot2::aes(label = .data$text, fill = .data$kind),
      size = size, label.padding = ggplot2::unit(0.15, "lines")
    ) +
    ggplot2::scale_fill_manual(NULL, values = node_colours) +
    ggplot2::scale_colour_manual(NULL, values = c(Flow = "grey35", Skip = "#D55E00")) +
    ggplot2::guides(fill = ggplot2::guide_legend(override.aes = list(label = ""))) +
    ggplot2::expand_limits(x = range(boxes$x) + c(-0.6, 0.6)) +
    ggplot2::labs(caption = paste0("From the top down, at depth ", drawing$depth, ".")) +
    theme_pictures()
}

#' @export
plot.torchhooks_graph <- function(x, ...) ggplot2::autoplot(x, ...)

node_kinds <- c(
  module = "Module", operation = "Operation", input = "Input or output", output = "Input or output"
)
node_colours <- c(Module = "#CFE6F2", Operation = "#FCF0B0", `Input or output` = "grey92")

# Sugiyama's layout bends a long edge around the levels that it skips.
place_graph <- function(boxes, links) {
  level <- rep(1, nrow(boxes))
  for (i in order(links$to)) {
    level[links$to[i]] <- max(level[links$to[i]], level[links$from[i]] + 1)
  }
  for (i in setdiff(links$from, links$to)) {
    level[i] <- min(level[links$to[links$from == i]]) - 1
  }
  graph <- igraph::make_graph(c(rbind(links$from, links$to)), n = nrow(boxes))
  layout <- igraph::layout_with_sugiyama(graph, layers = level, attributes = "none")
  extended <- layout$extd_graph
  x <- igraph::graph_attr(extended, "layout")[, 1]
  y <- -max(level) - 1 + igraph::graph_attr(extended, "layout")[, 2]
  ends <- igraph::as_edgelist(extended)
  link <- igraph::edge_attr(extended, "orig")
  paths <- unique(data.frame(link = rep(link, each = 2), point = c(t(ends))))
  paths$kind <- ifelse((level[links$to] - level[links$from] > 1)[paths$link], "Skip", "Flow")
  paths[c("x", "y")] <- list(x[paths$point], y[paths$point])
  own <- seq_len(nrow(boxes))
  list(boxes = cbind(boxes, x = x[own], y = y[own]), paths = paths[order(paths$link, -paths$y), ])
}

block_layers <- function(boxes, width, size) {
  repeated <- boxes[!is.na(boxes$block), ]
  if (nrow(repeated) == 0) {
    return(NULL)
  }
  bands <- data.frame(
    top = c(tapply(repeated$y, repeated$block, max)) + 0.45,
    bottom = c(tapply(repeated$y, repeated$block, min)) - 0.45,
    left = width[[1]] - 0.6, right = width[[2]] + 0.6
  )
  bands$block <- rownames(bands)
  edges <- ggplot2::aes(
    xmin = .data$left, xmax = .data$right, ymin = .data$bottom, ymax = .data$top
  )
  middle <- ggplot2::aes(.data$right + 0.03, (.data$top + .data$bottom) / 2, label = .data$block)
  list(
    ggplot2::geom_rect(edges, bands, fill = "grey94", inherit.aes = FALSE),
    ggplot2::geom_text(middle, bands, hjust = 0, size = size, lineheight = 0.9),
    ggplot2::expand_limits(x = width[[2]] + 0.6 + 0.3 * (diff(width) + 1.2))
  )
}
