#' Plot a result
#'
#' `autoplot()` is ggplot2's generic. It and `plot()` return a ggplot object, to which you can add
#' themes, labels and layers. Layers are in call order, colours are from the viridis scales, and
#' where there are many layers only some are labelled. Signed values are red and blue around zero.
#' If a few extreme values would wash out the rest, they are clipped, and the legend says so.
#'
#' Most plots fit a journal's column of 3.5 inches. Those that draw words or a graph need 7 inches,
#' so for one column save them with `ggsave(width = 3.5, height = 2.5, scale = 2)`.
#'
#' * A [layer_info()] table shows parameters, MACs and output memory along the network.
#' * [activations()] show each layer's distribution. With `layer`, they show one row's feature maps
#'   (4-D values), one row's tokens by units (3-D), or rows by units (2-D). A vision transformer's
#'   tokens are drawn on their patch grid.
#' * Statistics from [hook_stats()] or [ActivationStats()] show mean, sd and share near zero over
#'   the steps, or with `type = "hist"` the histograms as heat maps. The scale is logarithmic where
#'   the values span more than a factor of 100.
#' * A [model_input()] shows each picture's crop, each sound's wave, or each text's tokens.
#' * [attention_maps()] show one layer's heads for one row, and a [model_graph()] the model's flow.
#' * [surprisal()] is drawn along the text, a [logit_lens()] as a grid of layers by positions, and a
#'   [patch_sweep()] or [logit_attribution()] as a heat map centred on zero. A sweep of whole
#'   layers, or any with `type = "bars"`, has bars with their standard errors.
#'   The lens shows at most 24 layers and the last 14 positions, so that its text can be read.
#' * [edge_attribution()] shows the strongest edges by depth, and [circuit_score()] what they keep.
#' * A [grad_cam()] result shows the maps over their pictures, signals or slices of a volume.
#' * An [attribution()] is drawn over the picture, as coloured text, or along the signal with a line
#'   for each channel. For a table or for groups it shows a bar for each column of one row, or a
#'   swarm of many rows. A box or a region that is explained has a green outline.
#' * [check_attribution()] shows each map's deletion curve.
#' * [compare_layers()] gives a heat map of layer by layer, or against one target a profile with its
#'   intervals. An [rdm()] is a heat map for each layer. Each model of a nested list gets a panel.
#' * [compare_subjects()] shows the layers with their intervals, the subjects, and the noise
#'   ceiling. [layer_differences()] shows each difference with its interval.
#' * [probe_layers()] shows the scores by layer, or with `type = "confusion"` which classes a layer
#'   confuses. That needs `keep = TRUE`, and takes the best layer by default.
#' * [top_rows()] shows the photos with the unit's peak, or the passages around the listed tokens.
#' * A [snapshot_diff()] shows how far each layer moved, relative to its size.
#' * The result of [run_batches()] shows the losses, with those on validation data as points.
#'
#' @param object The result to plot.
#' @param layer The name of one layer, or for statistics of some. Histograms show at most 12
#'   evenly spaced layers by default. For attention it may be a number, and is by default the last.
#' @param heads The heads to show. By default, the first 16.
#' @param row The row to show, by number or name. For Grad-CAM and attributions, the rows;
#'   by default the first 12 pictures or texts, the first 4 signals, or all of a table. A model's
#'   input has its first 12 pictures or sounds, and shows 4.
#'   For surprisal, the rows; by default the first 4, or by text 30.
#'   For a logit attribution, the rows to average;
#'   by default all.
#' @param units The channels or units to show. By default, the 16 feature maps that vary most, or
#'   all units.
#' @param input For [top_rows()], the pictures that were extracted: paths, a folder or pixels.
#' @param model For [top_rows()] of pictures, the model, so that they are cropped as it saw them.
#' @param type For statistics, `"lines"` or `"hist"`. For probes, `"scores"` or `"confusion"`. For
#'   a sweep, `"map"` or `"bars"`.
#' @param n How many of the strongest edges to show, or of a sweep's cells as bars.
#' @param ceiling For probes, the best possible score, or the two ends of a band. For R² that is
#'   the mean of [noise_ceiling()], and for r the mean of its square roots.
#' @param log For statistics and losses, `TRUE` or `FALSE` to choose the scale yourself.
#' @param ... Not used.
#' @returns A ggplot object.
#' @examples
#' # Results plot without Python. This table is of a ResNet-18.
#' info <- readRDS(system.file("extdata", "resnet18-layers.rds", package = "torchhooks"))
#' autoplot(info) + ggplot2::labs(title = "ResNet-18")
#' @name autoplot
#' @usage NULL
#' @format NULL
#' @export
autoplot <- NULL # Bound to ggplot2's when the package loads.

plot_result <- function(x, ...) ggplot2::autoplot(x, ...)

#' @export
plot.torchhooks_layer_info <- plot_result

#' @export
plot.torchhooks_activations <- plot_result

#' @export
plot.torchhooks_stats <- plot_result

#' @export
plot.torchhooks_stats_table <- plot_result

#' @export
plot.torchhooks_cam <- plot_result

#' @export
plot.torchhooks_diff <- plot_result

#' @export
plot.torchhooks_losses <- plot_result

#' @export
plot.torchhooks_rollout <- plot_result

#' @export
plot.torchhooks_graph <- plot_result

#' @export
plot.torchhooks_model_input <- plot_result

#' @export
plot.torchhooks_surprisal <- plot_result

#' @export
plot.torchhooks_lens <- plot_result

#' @export
plot.torchhooks_contributions <- plot_result

#' @export
plot.torchhooks_sweep <- plot_result

#' @export
plot.torchhooks_edges <- plot_result

#' @export
plot.torchhooks_circuit <- plot_result

#' @export
plot.torchhooks_attribution <- plot_result

#' @export
plot.torchhooks_deletion <- plot_result

#' @export
plot.torchhooks_similarity <- plot_result

#' @export
plot.torchhooks_rdm <- plot_result

#' @export
plot.torchhooks_probes <- plot_result

#' @export
plot.torchhooks_subjects <- plot_result

#' @export
plot.torchhooks_differences <- plot_result

#' @export
plot.torchhooks_top_rows <- plot_result

#' @export
plot.torchhooks_overview <- plot_result

ink <- "#31688E"

# Okabe and Ito's colours, which colour-blind readers tell apart, for as long as they last.
distinct_colours <- function(count) {
  few <- c("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
  if (count <= length(few)) few[seq_len(count)] else grDevices::hcl.colors(count, "Dark 3")
}

evenly <- function(x, most) x[unique(round(seq(1, length(x), length.out = min(length(x), most))))]

shorten <- function(text, most = 36) {
  ifelse(nchar(text) > most, paste0("...", substring(text, nchar(text) - most + 4)), text)
}

truncated <- function(text, most) {
  ifelse(nchar(text) > most, paste0(substr(text, 1, min(most, 1e6) - 3), "..."), text)
}

in_order <- function(x) factor(x, levels = unique(x))

# Every so many, and the last.
spaced <- function(x, most) {
  step <- ceiling(length(x) / most)
  x[unique(c(seq(1, max(length(x) - step, 1), by = step), length(x)))]
}

# For a factor of layers in call order, from the top down.
scale_y_layers <- function(labelled = NULL, title = NULL, most = 24, labels = shorten) {
  ggplot2::scale_y_discrete(
    title,
    limits = rev, breaks = function(layers) spaced(labelled %||% layers, most), labels = labels,
    guide = ggplot2::guide_axis(check.overlap = TRUE)
  )
}

short_strips <- function(most) ggplot2::as_labeller(function(labels) shorten(labels, most))

plain_labels <- function(labels, most) shorten(token_labels(as.character(labels), Inf), most)

signed_colours <- c(low = "#2166AC", high = "#B2182B")

# Centred on zero. With `clip`, the largest 1% share the end colours, and the legend says so. A
# `clear` scale fades to nothing, for drawing over a picture.
scale_fill_signed <- function(title, values, clip = FALSE, clear = FALSE, opacity = "") {
  sizes <- c(abs(values[is.finite(values)]), .Machine$double.xmin)
  end <- if (clip) stats::quantile(sizes, 0.99, names = FALSE, type = 1) else max(sizes)
  end <- if (end > min(sizes)) end else max(sizes, 1e-12)
  ends <- signed_colours
  middle <- if (clear) paste0(ends, "00") else "#F7F7F7"
  ggplot2::scale_fill_gradientn(
    paste0(title, if (end < max(sizes)) "\n(the largest 1%\nare clipped)"),
    colours = c(paste0(ends[[1]], opacity), middle, paste0(ends[[2]], opacity)),
    values = c(0, 0.5, if (clear) 0.5 + 1e-9, 1),
    limits = c(-end, end), oob = squished, na.value = "grey80"
  )
}

squished <- function(x, range) pmin(pmax(x, range[[1]]), range[[2]])

check_plottable <- function(ok, message, call = rlang::caller_env()) {
  if (!ok) abort_torchhooks("argument", message, call = call)
}

check_columns <- function(x, columns, call = rlang::caller_env()) {
  message <- paste0("The plot needs the columns ", toString(columns), ".")
  check_plottable(all(columns %in% names(x)), message, call)
}

# Results that were joined would be drawn over each other, under the first one's title.
check_distinct <- function(cells, call = rlang::caller_env()) {
  message <- "Some lines repeat, as in results that were joined. Plot each result by itself."
  check_plottable(!anyDuplicated(cells), message, call)
}

check_layers_known <- function(layer, known, call = rlang::caller_env()) {
  unknown <- setdiff(layer, known)
  if (length(unknown) > 0) {
    near <- known[order(utils::adist(unknown[[1]], known))]
    message <- paste0(
      "There is no layer '", unknown[[1]], "' here. The nearest are ",
      toString(paste0("'", utils::head(near, 3), "'")), "."
    )
    abort_torchhooks("layer", message, layer = unknown[[1]], call = call)
  }
}

as_positions <- function(x, size, arg = rlang::caller_arg(x), call = rlang::caller_env()) {
  check_that(is_whole(x, 1) && all(x <= size), paste("from 1 to", size), x, arg, call)
}

# By number or by name.
chosen_rows <- function(row, count, names, call = rlang::caller_env()) {
  if (!is.character(row)) {
    return(as_positions(row, count, "row", call))
  }
  match(check_that(all(row %in% names), "among the row names", row, "row", call), names)
}

as_row <- function(row, x, call = rlang::caller_env()) {
  check_that(length(row) == 1, "one row", row, "row", call)
  chosen_rows(row, nrow(x), rownames(x), call)
}
