#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_sweep <- function(object, type = NULL, n = 20, ...) {
  message <- "Only means are drawn. Sweep with `per_row = FALSE`."
  check_plottable(!"row" %in% names(object), message)
  check_columns(object, c("layer", attr(object, "by"), "score", "recovered"))
  data <- as.data.frame(object)
  by <- as.character(attr(object, "by"))
  check_distinct(data[intersect(c("layer", by, "at"), names(data))])
  by <- union(intersect(c("token", "width"), by), by)
  is_map <- length(by) > 0 && all(lengths(lapply(data[by], unique)) <= 600) # or cells vanish
  type <- rlang::arg_match0(type %||% if (is_map) "map" else "bars", c("map", "bars"))
  check_plottable(type == "bars" || length(by) %in% 1:2, "A map needs one or two axes in `by`.")
  patched <- !all(is.na(data$recovered))
  data$value <- if (patched) data$recovered else data$score - attr(object, "score")
  data$error <- data[[if (patched) "recovered_se" else "change_se"]] %||% NA
  for (column in intersect(c("layer", "at"), names(data))) { # as swept, however they are sorted now
    swept <- attr(object, "order", exact = TRUE)[[column]]
    data[[column]] <- droplevels(factor(data[[column]], union(swept, as.character(data[[column]]))))
  }
  data <- data[order(data$layer), ]
  legend <- if (patched) "Share of the way\nfrom x's score\nto source's" else "Change\nin score"
  plot <- if (type == "bars") {
    plot_sweep_bars(data, by, as_count(n), gsub("\n", " ", legend))
  } else {
    plot_sweep_map(data, by, attr(object, "tokens"), legend)
  }
  plot + ggplot2::labs(
    title = in_lines(sweep_title(object), 42), subtitle = reference_scores(object)
  )
}

sweep_title <- function(x) {
  about <- attributes(x)
  by <- if (length(about[["by"]]) > 0) about[["by"]] else "layer"
  cell <- paste("each", paste(by, collapse = " and "))
  action <- if (!is.null(about[["source_score"]])) {
    paste("Patching", cell, "from source")
  } else {
    switch(about[["ablate"]] %||% "unknown",
      zero = paste("Setting", cell, "to zero"),
      mean = paste("Setting", cell, "to its mean"),
      paste("Ablating", cell)
    )
  }
  words <- c(
    action,
    if (!is.null(about[["to"]])) paste("on the direct path to", toString(about[["to"]], 80)),
    if (identical(about[["method"]], "gradient")) "estimated by gradient"
  )
  paste(strwrap(toString(words), 60), collapse = "\n")
}

plot_sweep_bars <- function(data, by, n, title) {
  is_cut <- length(by) > 0 && nrow(data) > n
  if (length(by) > 0) {
    data <- utils::head(data[order(-abs(data$value)), ], n)
    has_labels <- !is.null(data[["label"]]) && !anyNA(data$label)
    places <- lapply(setdiff(by, if (has_labels) "head"), function(axis) paste(axis, data[[axis]]))
    first <- list(if (has_labels) data$label else shorten(as.character(data$layer), 28))
    roles <- if (!is.null(data[["at"]])) list(paste("at", data$at))
    data$layer <- in_order(make.unique(do.call(paste, c(first, places, roles, sep = ", ")), " "))
  }
  has_errors <- !all(is.na(data$error))
  ends <- ggplot2::aes(xmin = .data$value - .data$error, xmax = .data$value + .data$error)
  caption <- c(
    if (is_cut) paste("The", n, "largest."), if (has_errors) "Bars: one standard error over rows."
  )
  ggplot2::ggplot(data, ggplot2::aes(.data$value, .data$layer)) +
    ggplot2::geom_col(fill = "#7FA6C2") +
    (if (has_errors) ggplot2::geom_errorbar(ends, width = 0.35, na.rm = TRUE)) +
    (if (length(by) == 0 && !is.null(data[["at"]])) ggplot2::facet_wrap(~at)) +
    ggplot2::labs(x = title, caption = in_lines(caption)) +
    scale_y_layers(most = 40, labels = \(cells) shorten(cells, 50)) +
    theme_layers()
}

# As papers have them: blocks as "L9" and heads as "H6", both from 0.
with_head_labels <- function(data) {
  blocks <- sub("H.*", "", data[["label"]] %||% NA)
  is_clear <- !anyNA(blocks) && length(unique(blocks)) == length(unique(data$layer))
  if (is_clear) {
    data$layer <- in_order(blocks)
    data$head <- factor(data$head, labels = paste0("H", sort(unique(data$head)) - 1))
  }
  data
}

plot_sweep_map <- function(data, by, tokens, legend) {
  data <- with_head_labels(data)
  data$column <- factor(data[[by[[1]]]])
  has_tokens <- by[[1]] == "token" && length(tokens) >= max(data$token)
  across <- ggplot2::scale_x_discrete(
    tools::toTitleCase(by[[1]]),
    breaks = function(all) evenly(all, if (has_tokens) 40 else 16),
    labels = if (has_tokens) function(at) token_labels(tokens[as.integer(at)]) else identity,
    guide = ggplot2::guide_axis(
      angle = if (has_tokens || !is.null(data[["at"]])) 90 else 0, check.overlap = TRUE
    )
  )
  panels <- c(if (length(by) == 2) "layer", intersect("at", names(data)))
  panels <- if (length(panels) > 0) ggplot2::facet_wrap(panels)
  if (length(by) == 1) {
    return(plot_around_zero(data, "layer", legend) + across + panels + scale_y_layers())
  }
  data$down <- factor(data[[by[[2]]]])
  few <- function(all) evenly(all, 4)
  plot_around_zero(data, "down", legend) + across + panels +
    ggplot2::scale_y_discrete(tools::toTitleCase(by[[2]]), limits = rev, breaks = few)
}
