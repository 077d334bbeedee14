#' Check which explanation to trust
#'
#' Deletes more and more of each row, in the order in which each attribution map ranks its parts,
#' and follows the score. A map that has found what the score rests on makes the score fall faster
#' than a random order does, so **a smaller area under its curve is better**.
#'
#' To delete a part is to replace it by the baseline, which is the same for all maps. The largest
#' signed values are deleted first, and a pixel's channels are deleted together. Equal values are
#' deleted in a mixed order. A text's special tokens are never deleted. [set_seed()] makes the
#' random order repeatable. Only one random order is drawn for each row, so `gain` is noisy on few
#' rows.
#'
#' The check favours methods that delete as it does, such as occlusion. Scattered pixels also make
#' a picture unnatural, which lowers its score whichever pixels they are, so that the random order
#' beats any smooth map. **For pictures, give tiles as `by`.**
#'
#' @inheritParams attribution
#' @param x The input that the maps explain.
#' @param maps A named list of results of [attribution()] or [grad_cam()], or of arrays with such
#'   shapes. Rows and other axes that have names are matched to those of `x`.
#' @param target,positions What is scored, and where. By default, what the first map explains. If
#'   that target was a function, you must give it again.
#' @param steps The number of steps from the whole row to none of it.
#' @param baseline,background What replaces the deleted parts, as in [attribution()]. By default,
#'   that of the first map that has one. Column means are then those of this `x`. With a
#'   `background`, the scores are means over its rows.
#' @param by Groups to delete whole, as in [attribution()]. They are ranked by their mean value. By
#'   default, any groups that all maps have.
#' @param object The result.
#' @param ... Not used.
#' @returns A tibble with `map`, `row`, `fraction`, `score` and any `name`. The maps include
#'   `"random"`. [autoplot()] draws their mean curves.
#'
#'   `summary()` gives each map's mean `area`, and its `gain`: how far its area is below the area of
#'   the random order. `se` and `gain_se` are their standard errors over the rows.
#' @references Petsiuk, Das and Saenko (2018). RISE: Randomized input sampling for explanation of
#'   black-box models. *BMVC*.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$Tanh(), nn$Linear(8L, 3L))
#' methods <- c(Shapley = "shapley", gradient = "gradient")
#' maps <- lapply(methods, \(method) attribution(model, iris[1:4], 1, method))
#' curves <- check_attribution(model, iris[1:4], maps, steps = 4)
#' summary(curves)
#' autoplot(curves)
#' @export
check_attribution <- function(model, x, maps, target = NULL, steps = 10, baseline = NULL,
                              background = NULL, positions = NULL, by = NULL, batch_size = NULL,
                              progress = interactive()) {
  ok <- rlang::is_bare_list(maps) && length(maps) > 0 && rlang::is_dictionaryish(maps)
  check_that(ok, "a list of maps, each with a name of its own", maps, "maps", environment())
  firsts <- lapply(maps, first_member)
  check_same_order(input_row_names(x), baseline = if (NROW(baseline) > 1) rownames(baseline))
  if (is.null(baseline) && is.null(background)) {
    given <- baseline_of(firsts, x)
    baseline <- given$baseline
    background <- given$background
  }
  if (is.null(target) && is.null(positions)) {
    given <- attr(firsts[[1]], "given", exact = TRUE)
    target <- given$target
    positions <- given$positions
    if (is_moved(firsts[[1]], x)) {
      rows <- rownames(firsts[[1]])
      target <- named_by_row(target, rows)
      positions <- if (is.list(positions)) named_by_row(positions, rows) else positions
    }
  }
  found <- call_python(
    "check_attribution",
    model = as_model(model), x = as_input(x, model),
    maps = lapply(maps, as_map, x, is_learner(model), environment()),
    target = as_target(target, x = x, by_name = TRUE), steps = as_count(steps),
    baseline = as_baseline(baseline, x, model), background = as_background(background, x, model),
    positions = as_row_positions(positions, x), batch_size = as_count(batch_size, null = TRUE),
    by = as_groups(by, x, model)$by, progress = as_progress(progress),
    row_names = input_row_names(x)
  )
  types <- c(map = "character", row = "integer", fraction = "double", score = "double")
  table <- as_table(found$values, c(types, if (!anyNA(found$values$name)) c(name = "character")))
  table$row <- table$row + 1L
  new_result(table, "torchhooks_deletion", baseline = found$baseline, label = found$label)
}

is_moved <- function(map, x) {
  names <- result_row_names(x)
  nrow(map) > 1 && !is.null(rownames(map)) && !is.null(names) && !identical(rownames(map), names)
}

# Names what a target has for each row after the rows of its map, so that it is matched by name.
named_by_row <- function(target, names) {
  if (inherits(target, "torchhooks_region") && length(dim(target$mask)) == 3) {
    rownames(target$mask) <- names
  }
  if (is_made_target(target)) {
    fields <- setdiff(names(target), c("mask", "layer"))
    target[fields] <- lapply(target[fields], named_by_row, names)
  } else if (length(target) == length(names)) {
    names(target) <- names
  }
  target
}

baseline_of <- function(maps, x, call = rlang::caller_env()) {
  first <- Position(function(map) !is.null(attr(map, "baseline", exact = TRUE)), maps)
  given <- if (!is.na(first)) attr(maps[[first]], "given", exact = TRUE)
  is_by_row <- !is.na(first) && NROW(given$baseline) == nrow(maps[[first]]) &&
    (is.character(given$baseline) || !is.null(dim(given$baseline)))
  if (!is.na(first) && (!isTRUE(given$has_baseline) || is_by_row && is_moved(maps[[first]], x))) {
    name <- names(maps)[[first]]
    message <- paste0("Map '", name, "' holds no baseline for these rows. Give `baseline`.")
    abort_torchhooks("argument", message, call = call)
  }
  given
}

# A map's numbers, with the labels that Python's own result would have.
as_map <- function(map, x, is_for_learner, call) {
  if (rlang::is_bare_list(map)) {
    return(list(members = lapply(map, as_map, NULL, is_for_learner, call)))
  }
  about <- attributes(map)
  values <- as_doubles(map, "maps", call)
  # A Learner's columns are matched in Python, which knows those that it uses.
  sorted <- function(cells) {
    in_order_of_axes(cells, if (!is_for_learner) cell_dimnames(x, cells), "maps", call)
  }
  groups <- about[["groups"]]
  values <- if (is.null(groups)) sorted(values) else values
  listed <- function(own) if (!is.null(own)) as.list(own)
  classes <- about[["target"]]
  list(values = array(values, dim(values)), labels = list(
    kind = about[["kind"]], method = about[["method"]], row_names = listed(rownames(map)),
    columns = if (is_for_learner) listed(colnames(map)), label = listed(about[["label"]]),
    cell_columns = if (is_for_learner) listed(colnames(groups)),
    groups = if (!is.null(groups)) sorted(groups) - 1, negative = listed(about[["negative"]]),
    score = if (!is.null(about[["score"]])) array(about[["score"]]),
    target = if (!is.null(classes)) lapply(classes, \(own) as.integer(own - 1))
  ))
}

standard_error <- function(x) stats::sd(x) / sqrt(length(x))

#' @rdname check_attribution
#' @export
summary.torchhooks_deletion <- function(object, ...) {
  check_columns(object, c("map", "row", "fraction", "score"))
  check_distinct(object[c("map", "row", "fraction")])
  area <- function(lines) {
    curve <- object[lines[order(object$fraction[lines])], ]
    sum(diff(curve$fraction) * (curve$score[-1] + curve$score[-nrow(curve)]) / 2)
  }
  areas <- tapply(seq_len(nrow(object)), list(object$row, in_order(object$map)), area)
  gains <- (if ("random" %in% colnames(areas)) areas[, "random"] else NA) - areas
  by_map <- function(values, fn) unname(apply(values, 2, fn))
  tibble::tibble(
    map = colnames(areas), area = by_map(areas, mean), se = by_map(areas, standard_error),
    gain = by_map(gains, mean), gain_se = by_map(gains, standard_error)
  )
}

#' @exportS3Method pillar::tbl_sum
tbl_sum.torchhooks_deletion <- function(x, ...) {
  labels <- unique(sub(", .*", "", attr(x, "label", exact = TRUE)))
  c(
    NextMethod(),
    Baseline = attr(x, "baseline", exact = TRUE),
    Score = if (length(labels) > 0) toString(labels, width = 60)
  )
}

#' @rdname autoplot
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_deletion <- function(object, ...) {
  check_columns(object, c("map", "row", "fraction", "score"))
  check_distinct(object[c("map", "row", "fraction")])
  lines <- data.frame(map = in_order(object$map), fraction = object$fraction, score = object$score)
  data <- stats::aggregate(score ~ map + fraction, lines, mean)
  data$se <- stats::aggregate(score ~ map + fraction, lines, standard_error)$score
  maps <- setdiff(levels(data$map), "random")
  colours <- c(stats::setNames(distinct_colours(length(maps)), maps), random = "grey45")
  band <- ggplot2::aes(ymin = .data$score - .data$se, ymax = .data$score + .data$se)
  has_errors <- !anyNA(data$se)
  baseline <- gsub("`", "", attr(object, "baseline", exact = TRUE))
  ggplot2::ggplot(data, ggplot2::aes(.data$fraction, .data$score, fill = .data$map)) +
    (if (has_errors) ggplot2::geom_ribbon(band, alpha = 0.15)) +
    ggplot2::geom_line(ggplot2::aes(colour = .data$map), linewidth = 0.7) +
    ggplot2::scale_colour_manual("Order", values = colours, aesthetics = c("colour", "fill")) +
    ggplot2::labs(
      x = "Share deleted", y = "Mean score", title = "Deletion curves",
      subtitle = "The faster the score falls, the better the map.",
      caption = paste(c(
        if (has_errors) "Bands: one standard error over rows.", sprintf("Baseline: %s", baseline)
      ), collapse = "\n")
    ) +
    theme_plain()
}
