# The layers of a nested list are called "model/layer".
model_of <- function(layers) in_order(sub("/?[^/]*$", "", layers))

without_model <- function(layers) shorten(sub(".*/", "", layers))

# A row of panels for each model, so that no line joins two, and a column for each of `across`.
model_panels <- function(data, across = NULL, scales = "free_y") {
  rows <- if (any(data$model != "")) "model" else "."
  if (rows != "." || !is.null(across)) {
    ggplot2::facet_grid(paste(rows, "~", across %||% "."), scales = scales, space = scales)
  }
}

# Points down the layers, joined, with a range between the columns `ends`.
along_layers <- function(data, ends, across = NULL, title = NULL) {
  count <- length(unique(data$layer))
  size <- min(2, 60 / count)
  joined <- data[stats::ave(as.integer(data$layer), data$model, FUN = \(n) max(n) - min(n)) > 0, ]
  is_grid <- any(data$model != "") || is.null(across)
  list(
    ggplot2::geom_path(data = joined, colour = ink, alpha = 0.4, na.rm = TRUE),
    if (!is.null(ends)) {
      range <- ggplot2::aes(xmin = .data[[ends[[1]]]], xmax = .data[[ends[[2]]]])
      ggplot2::geom_linerange(range, colour = ink, linewidth = size / 3, na.rm = TRUE)
    },
    ggplot2::geom_point(colour = ink, size = size, na.rm = TRUE),
    if (is_grid) model_panels(data, across) else ggplot2::facet_wrap(across),
    scale_y_layers(title = title, labels = without_model),
    theme_layers()
  )
}

with_models <- function(data, layers = data$layer) {
  data <- as.data.frame(data)
  data$layer <- in_order(as.character(layers))
  data$model <- model_of(data$layer)
  data
}

ceiling_band <- function(ends) {
  list(
    ggplot2::geom_rect(
      ggplot2::aes(xmin = .data$from, xmax = .data$to, ymin = -Inf, ymax = Inf),
      data.frame(from = min(ends), to = max(ends)),
      fill = "grey85", inherit.aes = FALSE, na.rm = TRUE
    ),
    ggplot2::geom_vline(xintercept = ends[!is.na(ends)], colour = "grey50", linetype = "dashed")
  )
}

repeated_layers <- "Layers are repeated. Give several models in one call, as a named list."

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_subjects <- function(object, ...) {
  check_columns(object, c("layer", "similarity", "lower", "upper"))
  subjects <- attr(object, "subjects", exact = TRUE)
  check_one_result(object, "similarity", rowMeans(subjects), environment())
  data <- with_models(object)
  each <- data[rep(seq_len(nrow(data)), ncol(subjects)), ]
  each$similarity <- as.vector(subjects[object$layer, ])
  ggplot2::ggplot(data, ggplot2::aes(.data$similarity, .data$layer, group = 1)) +
    ceiling_band(attr(object, "ceiling", exact = TRUE)) +
    ggplot2::geom_vline(xintercept = 0, colour = "grey60") +
    ggplot2::geom_point(
      data = each, position = ggplot2::position_nudge(y = -0.22),
      colour = "#35B779", alpha = 0.6, size = min(1, 30 / nrow(data)), na.rm = TRUE
    ) +
    along_layers(data, c("lower", "upper")) +
    ggplot2::labs(
      x = "Spearman correlation", title = "RSA with subjects",
      subtitle = in_lines(subjects_design(object), 54),
      caption = "Small dots: subjects. Grey band: noise ceiling."
    )
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_probes <- function(object, type = "scores", layer = NULL, ceiling = NULL, ...) {
  check_columns(object, c("layer", "metric", "score", "se", "control"))
  check_plottable(!anyDuplicated(object$layer), repeated_layers)
  if (rlang::arg_match0(type, c("scores", "confusion")) == "confusion") {
    return(plot_confusion(object, layer %||% object$layer[which.max(object$score)]))
  }
  ok <- is.null(ceiling) || (is.numeric(ceiling) && length(ceiling) %in% 1:2 && !anyNA(ceiling))
  check_that(ok, "one number, or the two ends of a band", ceiling, "ceiling", environment())
  check_layers_known(layer, object$layer)
  data <- with_models(object[object$layer %in% (layer %||% object$layer), ])
  data[c("low", "high")] <- list(data$score - data$se, data$score + data$se)
  metric <- data$metric[[1]]
  chance <- if (metric == "balanced_accuracy") 1 / length(attr(object, "classes", TRUE)) else 0
  chance[metric == "r"] <- NA # held-out r is below zero by chance
  baseline <- unique(data[["baseline"]])
  titles <- list(balanced_accuracy = "Balanced accuracy", r_squared = expression(R^2), r = "r")
  ggplot2::ggplot(data, ggplot2::aes(.data$score, .data$layer, group = 1)) +
    (if (!is.null(ceiling)) ceiling_band(ceiling)) +
    (if (is.finite(chance)) ggplot2::geom_vline(xintercept = chance, colour = "grey60")) +
    (if (!is.null(baseline)) ggplot2::geom_vline(xintercept = baseline, linetype = "dotted")) +
    ggplot2::geom_point(
      ggplot2::aes(x = .data$control),
      shape = 1, colour = "grey35", size = min(2, 60 / nrow(data)), na.rm = TRUE
    ) +
    along_layers(data, c("low", "high")) +
    ggplot2::labs(
      x = titles[[metric]], title = "Linear probes",
      subtitle = if (!is.null(attr(object, "fold", TRUE))) in_lines(probe_design(object), 54),
      caption = in_lines(probe_caption(data, ceiling))
    )
}

probe_caption <- function(data, ceiling) {
  parts <- c(
    "Bars: one standard error.", if (!all(is.na(data$control))) "Open circles: permuted outcomes.",
    if (data$metric[[1]] != "r") "Grey line: chance.",
    if (!is.null(data[["baseline"]])) "Dotted: covariates alone.",
    if (!is.null(ceiling)) "Dashed: noise ceiling."
  )
  paste(strwrap(paste(parts, collapse = " "), 82), collapse = "\n")
}

plot_confusion <- function(object, layer, call = rlang::caller_env()) {
  classes <- attr(object, "classes", exact = TRUE)
  check_plottable(!is.null(classes), "Only a probe of classes has confusions.", call)
  kept <- kept_in(object, call)
  shown <- intersect(kept$levels, classes)
  predicted <- factor(classes[max.col(fit_of(object, layer, call)$fitted, "first")], shown)
  counts <- table(true = factor(classes[kept$observed + 1], shown), predicted = predicted)
  data <- as.data.frame(counts, responseName = "count")
  data$share <- as.vector(proportions(counts, 1))
  data$colour <- ifelse(data$share > 0.5 | is.na(data$share), "black", "white")
  numbers <- ggplot2::aes(label = .data$count, colour = I(.data$colour))
  some <- function(labels) spaced(labels, 40)
  short <- function(labels) plain_labels(labels, 24)
  ggplot2::ggplot(data, ggplot2::aes(.data$predicted, .data$true, fill = .data$share)) +
    ggplot2::geom_tile() +
    (if (length(shown) <= 15) ggplot2::geom_text(numbers, size = 3)) +
    ggplot2::scale_fill_viridis_c("Share of the\ntrue class", limits = 0:1, na.value = "grey80") +
    ggplot2::scale_x_discrete(
      "Predicted class",
      breaks = some, labels = short, guide = ggplot2::guide_axis(angle = 45)
    ) +
    ggplot2::scale_y_discrete("True class", limits = rev, breaks = some, labels = short) +
    ggplot2::coord_equal(expand = FALSE) +
    ggplot2::labs(title = paste("Held-out classes of", layer), subtitle = probe_design(object)) +
    theme_layers()
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_differences <- function(object, ...) {
  check_columns(object, c("first", "second", "difference", "lower", "upper", "p_adjusted"))
  level <- attr(object, "level", exact = TRUE) %||% 0.95
  data <- as.data.frame(object)
  if (nrow(unique(data[c("first", "second")])) > 30) {
    return(plot_difference_grid(data, level))
  }
  data$pair <- in_order(paste(data$first, "-", data$second))
  verdicts <- paste("Adjusted p", c("below", "not below"), format(1 - level))
  data$verdict <- factor(verdicts[2 - (data$p_adjusted < 1 - level)], verdicts)
  ggplot2::ggplot(data, ggplot2::aes(.data$difference, .data$pair, colour = .data$verdict)) +
    ggplot2::geom_vline(xintercept = 0, colour = "grey60") +
    ggplot2::geom_linerange(ggplot2::aes(xmin = .data$lower, xmax = .data$upper), na.rm = TRUE) +
    ggplot2::geom_point(size = min(2, 60 / nlevels(data$pair)), na.rm = TRUE) +
    (if (length(unique(data[["y"]])) > 1) ggplot2::facet_wrap(~ in_order(y))) +
    ggplot2::scale_colour_manual(NULL, values = stats::setNames(c(ink, "grey65"), verdicts)) +
    scale_y_layers(most = 30, labels = \(pairs) shorten(pairs, 60)) +
    ggplot2::labs(
      x = "Difference", title = "Differences between layers",
      subtitle = paste0(100 * level, "% intervals, not adjusted")
    ) +
    theme_layers() +
    ggplot2::theme(legend.position = "bottom")
}

plot_difference_grid <- function(data, level) {
  layers <- unique(c(rbind(data$first, data$second)))
  data[c("first", "second")] <- lapply(data[c("first", "second")], factor, layers)
  significant <- data[which(data$p_adjusted < 1 - level), ]
  ggplot2::ggplot(data, ggplot2::aes(.data$second, .data$first)) +
    ggplot2::geom_tile(ggplot2::aes(fill = .data$difference)) +
    ggplot2::geom_point(data = significant, size = 15 / length(layers)) +
    (if (length(unique(data[["y"]])) > 1) ggplot2::facet_wrap(~ in_order(y))) +
    scale_fill_signed("First less\nsecond", data$difference) +
    ggplot2::scale_x_discrete(
      "Second",
      breaks = \(all) spaced(all, 24), labels = shorten, guide = ggplot2::guide_axis(angle = 45)
    ) +
    scale_y_layers(title = "First") +
    ggplot2::labs(
      title = "Differences between layers",
      subtitle = paste("Dots: adjusted p below", format(1 - level))
    ) +
    theme_layers()
}
