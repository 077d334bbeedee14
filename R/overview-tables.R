# A table whose cells stay text in any document.
text_table <- function(...) {
  columns <- lapply(rlang::list2(...), function(column) as.character(unname(column)))
  new_result(tibble::as_tibble(columns, .name_repair = "minimal"), "torchhooks_text_table")
}

#' @exportS3Method knitr::knit_print
knit_print.torchhooks_text_table <- function(x, ...) {
  is_number <- vapply(x, \(cells) all(grepl("^[-0-9.,e+]*[%kMGT]?$", cells)), TRUE)
  as_markdown(markdown_table(as.list(x), ifelse(is_number, "r", "l")))
}

percent_text <- function(x) sprintf("%.1f%%", 100 * x)

column_table <- function(x, most = 20) {
  data <- as.data.frame(x)
  shown <- data[seq_len(min(ncol(data), most))]
  cells <- lapply(shown, function(column) format(column, digits = 3, trim = TRUE))
  rows <- lapply(seq_len(nrow(data)), function(row) vapply(cells, `[[`, "", row))
  names(rows) <- unlist(input_row_names(x)) %||% paste("Row", seq_along(rows))
  title <- if (ncol(data) > most) paste("First", most, "of", ncol(data), "columns") else "Column"
  text_table(!!title := names(shown), !!!rows)
}

# At the greatest depth that fits, with each run of equal blocks as one line.
folded_table <- function(info, most = 40) {
  lines <- NULL
  for (depth in seq_len(max(info$depth, 1))) {
    deeper <- merge_runs(innermost_rows(info, depth))
    room <- if (any(lines$run > 1)) most / 2 else most
    if (nrow(deeper) > room && !is.null(lines)) break
    lines <- deeper
  }
  if (nrow(lines) > most) {
    rest <- lines[most:nrow(lines), ]
    lines <- lines[seq_len(most), ]
    lines[most, c("layer", "type", "output")] <- list(paste(nrow(rest), "more lines"), "", "")
    lines[most, c("params", "macs")] <- list(sum(rest$params), sum(rest$macs))
  }
  count <- function(x) ifelse(c(x, 1) == 0, "", count_text(c(x, sum(x))))
  text_table(
    Layer = c(lines$layer, "Total"), Type = c(lines$type, ""), Output = c(lines$output, ""),
    Parameters = count(lines$params), MACs = count(lines$macs)
  )
}

# A parent is listed only for what it holds or computes itself.
innermost_rows <- function(info, depth) {
  rows <- roll_up(info, depth)
  is_innermost <- c(diff(rows$depth) <= 0 | rows$call[-1] == 0, TRUE)
  lines <- data.frame(
    layer = paste0(rows$layer, call_suffix(rows)), type = rows$type,
    output = ifelse(rows$call == 0, "not called", as.character(rows$output_shape)),
    params = rows$params, macs = rows$macs
  )
  lines[is_innermost | rows$params > 0 | rows$macs > 0, ]
}

merge_runs <- function(lines) {
  stem <- sub("[0-9]+$", "", lines$layer)
  runs <- rle(do.call(paste, c(list(stem), lines[-1])))$lengths
  last <- cumsum(runs)
  merged <- lines[last - runs + 1, ]
  ends <- paste0(" to ", substring(lines$layer[last], nchar(stem[last]) + 1))
  merged$layer <- paste0(merged$layer, ifelse(runs > 1, ends, ""))
  merged$type <- paste0(ifelse(runs > 1, paste0(runs, " \u00d7 "), ""), merged$type)
  merged[c("params", "macs")] <- merged[c("params", "macs")] * runs
  cbind(merged, run = runs)
}

health_table <- function(batches, most = 24) {
  batches <- batches[batches$layer %in% evenly(unique(batches$layer), most), ]
  layer <- in_order(batches$layer)
  average <- function(column) as.vector(tapply(column, layer, mean))
  text_table(
    Layer = levels(layer), Mean = signif(average(batches$mean), 3),
    SD = signif(average(batches$sd), 3), `Near zero` = percent_text(average(batches$near_zero)),
    `Not finite` = commas(as.vector(tapply(batches$nonfinite, layer, sum)))
  )
}

software_versions <- function() {
  own <- vapply(c("torchhooks", "reticulate"), \(name) format(utils::packageVersion(name)), "")
  versions <- c(own, R = format(getRversion()), unlist(call_python("versions")))
  text_table(Software = names(versions), Version = versions)
}
