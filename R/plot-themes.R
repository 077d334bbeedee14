# Titles, captions and legends that fit a journal's column of 3.5 inches.
theme_column <- function() {
  text <- function(size, ...) ggplot2::element_text(size = ggplot2::rel(size), ...)
  ggplot2::theme(
    plot.title.position = "plot", plot.caption.position = "plot",
    plot.title = text(1), plot.subtitle = text(0.8), plot.caption = text(0.68, hjust = 0),
    legend.title = text(0.8), legend.text = text(0.72),
    legend.key.size = ggplot2::unit(0.9, "lines"), legend.spacing = ggplot2::unit(0.3, "lines"),
    legend.box.spacing = ggplot2::unit(0.2, "lines")
  )
}

theme_plain <- function() {
  ggplot2::theme_minimal() + theme_column() +
    ggplot2::theme(axis.title = ggplot2::element_text(size = ggplot2::rel(0.85)))
}

# In lines that such a column holds.
in_lines <- function(text, width = 62) {
  if (length(text) > 0) paste(strwrap(paste(text, collapse = " "), width), collapse = "\n")
}

theme_layers <- function() {
  theme_plain() +
    ggplot2::theme(
      panel.grid.major.y = ggplot2::element_blank(),
      panel.grid.minor = ggplot2::element_blank(),
      panel.spacing.x = ggplot2::unit(1.5, "lines")
    )
}

scale_x_counts <- function(name, marks = 5) {
  whole <- function(limits) Filter(\(mark) mark == round(mark), pretty(limits, marks))
  ggplot2::scale_x_continuous(
    name,
    breaks = whole, labels = commas, guide = ggplot2::guide_axis(check.overlap = TRUE)
  )
}

theme_legend_below <- function() {
  ggplot2::theme(
    legend.position = "bottom", legend.key.height = ggplot2::unit(0.5, "lines"),
    legend.box.spacing = ggplot2::unit(0, "lines"), legend.margin = ggplot2::margin()
  )
}

theme_pictures <- function() {
  ggplot2::theme_void() + theme_column() +
    ggplot2::theme(
      strip.text = ggplot2::element_text(margin = ggplot2::margin(3, 0, 3, 0)),
      plot.margin = ggplot2::margin(5, 5, 5, 5),
      plot.background = ggplot2::element_rect(fill = "white", colour = NA)
    )
}
