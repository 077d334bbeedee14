# Texts as tiles that are filled by `value`, each under its title, in lines of `width` letters.
plot_text <- function(tokens, titles, width = 76) {
  tokens$label <- token_labels(tokens$token, 30)
  tokens$size <- nchar(tokens$label, "width") + 1.2
  tokens$panel <- titles
  tokens$ink <- tokens[["ink"]] %||% "black"
  tokens$line <- stats::ave(tokens$size, titles, FUN = function(sizes) wrapped(sizes, width))
  tokens$x <- stats::ave(tokens$size, titles, tokens$line, FUN = cumsum) - tokens$size / 2
  lines <- tapply(tokens$line, titles, max)
  tops <- cumsum(c(0, lines + 1.4))[seq_along(lines)]
  tokens$y <- -tops[as.integer(titles)] - tokens$line
  headings <- data.frame(x = 0, y = -tops, label = token_labels(names(lines), width))
  height <- 0.5 - min(tokens$y)
  size <- min(2.8, 56 / height)
  ggplot2::ggplot(tokens, ggplot2::aes(.data$x, .data$y, label = .data$label)) +
    ggplot2::geom_tile(ggplot2::aes(width = .data$size - 0.3, fill = .data$value), height = 0.85) +
    ggplot2::geom_text(ggplot2::aes(colour = I(.data$ink)), family = "mono", size = size) +
    ggplot2::geom_text(data = headings, hjust = 0, size = 1.1 * size, colour = "grey25") +
    ggplot2::expand_limits(x = c(0, width), y = 0.5) +
    ggplot2::coord_fixed(min(3, 40 / height)) +
    theme_pictures() +
    ggplot2::theme(legend.position = "bottom", legend.key.width = ggplot2::unit(1.8, "lines"))
}

# The line, from 1, on which each of some widths comes to stand.
wrapped <- function(sizes, width) {
  used <- Reduce(\(used, size) size + used * (used + size <= width), sizes, accumulate = TRUE)
  cumsum(used == sizes)
}

# A token may be part of a character, and the mark for that stops R's pdf device.
token_labels <- function(tokens, most = 14) {
  truncated(encodeString(gsub("\ufffd", "?", tokens)), most)
}

joined_tokens <- function(tokens) {
  starts_word <- is.na(tokens$word) | !duplicated(tokens$word)
  pieces <- sub("^(##| )", "", tokens$token)
  token_labels(trimws(paste0(ifelse(starts_word, " ", ""), pieces, collapse = "")), Inf)
}
