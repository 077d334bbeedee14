#' Distances between rows, by layer
#'
#' Gives each layer's representational dissimilarity matrix as R's own `dist`, which [hclust()],
#' [cmdscale()] and [compare_layers()] take.
#'
#' A constant row has no correlation distance, and a row of zeros no cosine distance. Their cells
#' are `NA`, with a warning.
#'
#' @section Conditions and runs:
#' With `condition`, the rows are trials. The trials of one condition are averaged, and the
#' distances are between conditions, ordered by a factor's levels, by value for numbers, or by first
#' appearance for strings.
#'
#' Noise makes all such distances too large. `"crossnobis"` does not have that bias, so it is zero
#' on average between conditions that do not differ, and can be negative. It multiplies two
#' conditions' difference in one `run` with that in another, averages over the pairs of runs that
#' have both, and divides by the number of units, as rsatoolbox does. It is a squared distance.
#'
#' Each pair of runs is whitened by the covariance of the *other* runs' residuals, shrunk towards
#' its diagonal, since the pair's own residuals would bias the distance upward. Whitening needs at
#' least four runs. With two or three, nothing is whitened; the printed result says so, and its
#' attribute `whitened` is `FALSE`.
#'
#' @inheritSection compare_layers Rows and units
#' @inheritParams compare_layers
#' @param x Activations, the path of a store, a named list of those or of matrices, or one matrix or
#'   data frame.
#' @param distance `"correlation"` (1 less Pearson's r), `"cosine"`, `"euclidean"` or
#'   `"crossnobis"`.
#' @param condition The condition or stimulus of each row.
#' @param run The run or session of each row, for `"crossnobis"`.
#' @param layers Addresses or globs of the layers to take. By default, all.
#' @returns A named list of `dist` objects, labelled with the rows' names. [autoplot()] draws them.
#' @references Walther et al. (2016). Reliability of dissimilarity measures for multi-voxel pattern
#'   analysis. *NeuroImage* 137.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' words <- c("cat", "dog", "horse", "red", "green", "blue")
#' distances <- rdm(extract_activations(model, setNames(nm = words), "encoder", "token_mean"))
#' plot(hclust(distances$encoder))
#'
#' rdm(iris[1:4], "crossnobis", condition = iris$Species, run = rep(1:5, 30))$x
#' @export
rdm <- function(x, distance = "correlation", layers = NULL, progress = interactive(),
                max_bytes = NULL, condition = NULL, run = NULL) {
  found <- call_python(
    "rdm",
    x = as_representations(x), distance = as_string(distance), layers = as_strings(layers),
    progress = as_progress(progress), max_bytes = as_bytes(max_bytes),
    condition = as_row_labels(condition), run = as_row_labels(run)
  )
  as_dist <- function(cells) {
    structure(
      nan_as_na(as.vector(cells)),
      Size = as.integer(found$size), Labels = found$row_names, Diag = FALSE, Upper = FALSE,
      method = distance, class = "dist"
    )
  }
  new_rdm(lapply(found$values, as_dist), found[["whitened"]])
}

new_rdm <- function(distances, whitened) {
  new_result(distances, c("torchhooks_rdm", "list"), whitened = whitened)
}

#' @export
`[.torchhooks_rdm` <- function(x, i) new_rdm(unclass(x)[i], attr(x, "whitened", exact = TRUE))

#' @export
`$.torchhooks_rdm` <- function(x, name) x[[name]]

#' @export
print.torchhooks_rdm <- function(x, ...) {
  about <- function(own) {
    ends <- sprintf("%.3g", stats::quantile(own, c(0, 0.5, 1), na.rm = TRUE))
    paste0(
      commas(attr(own, "Size")), " rows, ", attr(own, "method"), " distance from ", ends[[1]],
      " to ", ends[[3]], ", median ", ends[[2]]
    )
  }
  writeLines(c(
    paste0("<Distances> ", length(x), " layer", if (length(x) != 1) "s"),
    listing_lines(names(x), vapply(utils::head(unclass(x), 20), about, "")),
    if (isFALSE(attr(x, "whitened", exact = TRUE))) "Not whitened, as that takes four runs."
  ))
  invisible(x)
}
