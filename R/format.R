shape_text <- function(shape) {
  if (is.null(shape)) "" else if (length(shape) == 0) "scalar" else paste(shape, collapse = "x")
}

# One shape or a list of them, in which a long run of equal ones is counted.
shapes_text <- function(shapes) {
  if (!is.list(shapes)) {
    return(shape_text(shapes))
  }
  runs <- rle(vapply(shapes, shape_text, ""))
  written <- function(text, n) if (n > 2) paste(n, "of", text) else rep(text, n)
  toString(unlist(Map(written, runs$values, runs$lengths)))
}

commas <- function(x) formatC(x, format = "f", digits = 0, big.mark = ",", decimal.mark = ".")

# Three significant digits and a unit, for each power of a thousand.
scaled_text <- function(x, units, gap) {
  power <- findInterval(x, 999.5 * 1000^(0:3))
  scaled <- x / 1000^power
  number <- sprintf("%.3g", scaled)
  number[power == 4] <- formatC(scaled[power == 4], digits = 1, format = "f", big.mark = ",")
  paste0(number, gap, units[power + 1])
}

count_text <- function(x) scaled_text(x, c("", "k", "M", "G", "T"), "")

bytes_text <- function(x) scaled_text(x, c("B", "kB", "MB", "GB", "TB"), " ")

# Indented lines of a name and a description, at most `most` of them.
listing_lines <- function(names, descriptions, most = 20) {
  if (length(names) == 0) {
    return(character())
  }
  shown <- seq_len(min(length(names), most))
  lines <- paste0("  ", format(names[shown]), "  ", descriptions[shown])
  c(lines, if (length(names) > most) paste0("  ... and ", length(names) - most, " more"))
}

# Entities rather than backslashes, since R Markdown reads an escaped bracket as mathematics.
escape_markdown <- function(text) {
  marks <- gregexpr("[!-\\-/:-@\\[-`{-~\r\n\t]|[.](?=[.])", text, perl = TRUE)
  regmatches(text, marks) <- lapply(regmatches(text, marks), function(found) {
    sprintf("&#%d;", vapply(found, utf8ToInt, integer(1)))
  })
  text
}

# In characters. Long texts wrap, but their words should not.
column_width <- function(text) {
  longest <- function(own, most) min(max(nchar(own), 1, na.rm = TRUE), most)
  max(longest(text, 24), longest(unlist(strsplit(text, " ", fixed = TRUE)), 44)) + 2
}

markdown_table <- function(columns, align) {
  cells <- lapply(columns, function(text) escape_markdown(replace(text, is.na(text), "NA")))
  widths <- unlist(Map(function(name, text) column_width(c(name, text)), names(columns), columns))
  # Pandoc sets the columns' relative widths by their dashes, if a line has over 72 characters.
  widths <- widths * ceiling(72 / sum(widths))
  rules <- ifelse(align == "r", paste0(strrep("-", widths), ":"), paste0(":", strrep("-", widths)))
  rows <- c(
    paste(escape_markdown(names(columns)), collapse = " | "),
    paste(rules, collapse = "|"),
    do.call(paste, c(unname(cells), sep = " | "))
  )
  c("", paste0("| ", rows, " |"), "")
}

as_markdown <- function(lines) knitr::asis_output(paste(c("", lines, ""), collapse = "\n"))
