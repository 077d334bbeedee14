#' @rdname layer_info
#' @export
print.torchhooks_layer_info <- function(x, ..., depth = NULL, width = getOption("width")) {
  if (!is_whole_table(x)) {
    print(tibble::as_tibble(x), ...)
    return(invisible(x))
  }
  columns <- fit_columns(roll_up(x, as_count(depth, min = 0, null = TRUE)), width)
  justify <- ifelse(names(columns) %in% text_columns, "left", "right")
  cells <- Map(function(title, text, side) format(c(title, text), justify = side),
               names(columns), columns, justify)
  lines <- do.call(paste, c(unname(cells), sep = "  "))
  rule <- strrep("-", nchar(lines[[1]]))
  totals <- total_lines(x)
  footer <- paste(format(paste0(names(totals), ":")), totals)
  writeLines(trimws(c(lines[[1]], rule, lines[-1], rule, footer), "right"))
  invisible(x)
}

#' @exportS3Method knitr::knit_print
knit_print.torchhooks_layer_info <- function(x, ...) {
  if (!is_whole_table(x)) {
    return(knitr::knit_print(tibble::as_tibble(x), ...))
  }
  columns <- display_columns(x)
  if (max(nchar(columns$layer)) > 30) {
    columns$layer <- tree_names(x, short = TRUE)
  }
  columns$layer <- gsub("  ", "\u00a0\u00a0", columns$layer, fixed = TRUE)
  totals <- total_lines(x)
  as_markdown(c(
    markdown_table(columns, ifelse(names(columns) %in% text_columns, "l", "r")),
    paste0("- ", names(totals), ": ", totals)
  ))
}

text_columns <- c("layer", "type", "output")

tree_names <- function(rows, short) {
  names <- rows$layer
  parents <- character()
  for (i in if (short) which(rows$call > 0)) {
    parent <- parents[rows$depth[[i]]]
    if (isTRUE(startsWith(names[[i]], paste0(parent, "."))) && length(parent) == 1) {
      names[[i]] <- substring(names[[i]], nchar(parent) + 1)
    }
    parents[[rows$depth[[i]] + 1]] <- rows$layer[[i]]
  }
  paste0(strrep("  ", rows$depth * (rows$call > 0)), names, call_suffix(rows))
}

call_suffix <- function(rows) {
  ifelse(rows$layer %in% rows$layer[rows$call > 1], paste0("#", rows$call), "")
}

display_columns <- function(rows) {
  blank_zero <- function(x, as_text) ifelse(x == 0, "", as_text(x))
  list(
    layer = tree_names(rows, short = FALSE),
    type = rows$type,
    output = ifelse(rows$call == 0, "not called", output_text(rows)),
    params = blank_zero(rows$params, count_text),
    MACs = blank_zero(rows$macs, count_text),
    activations = blank_zero(rows$activations, count_text),
    memory = blank_zero(rows$output_bytes, bytes_text)
  )
}

output_text <- function(rows) {
  others <- unclass(rows)$other_shapes %||% list(NULL)
  all_of <- function(first, rest) shapes_text(c(list(first), rest))
  unlist(Map(all_of, unclass(rows$output_shape), unclass(others)))
}

fit_columns <- function(rows, width) {
  widths <- function() pmax(vapply(columns, function(x) max(nchar(x)), 1), nchar(names(columns)))
  excess <- function() sum(widths()) + 2 * (length(columns) - 1) - width
  columns <- display_columns(rows)
  if (excess() > 0) {
    columns$layer <- tree_names(rows, short = TRUE)
  }
  for (title in c("activations", "memory", "type")) {
    if (excess() > 0) columns[[title]] <- NULL
  }
  room <- max(widths()[["layer"]] - max(excess(), 0), 12)
  long <- nchar(columns$layer) > room
  tails <- substring(columns$layer, nchar(columns$layer) - room + 2)
  columns$layer[long] <- paste0("~", tails[long])
  columns
}

total_lines <- function(x) {
  totals <- attr(x, "totals")
  trainable <- paste0("(", commas(totals$trainable_params), " trainable)")
  c(
    Parameters = paste(commas(totals$params), trainable),
    Buffers = commas(totals$buffers),
    MACs = commas(totals$macs),
    Activations = commas(totals$activations),
    Memory = paste(
      bytes_text(totals$weight_bytes), "of weights,", bytes_text(totals$output_bytes),
      "of leaf outputs"
    )
  )
}
