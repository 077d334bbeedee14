#' Distances between rows, by layer
#'
#' Gives each layer's representational dissimilarity matrix as R's own `dist`, which [hclust()],
#' [cmdscale()] and [compare_layers()] take.
#'
#' A constant row has no correlation distance, and a row of zeros no cosine distance. Their cells
#' are `NA`, with a warning.
#'
#' @inheritSection compare_layers Rows and units
#' @inheritParams compare_layers
#' @param x Activations, the path of a store, a named list of matrices, or one matrix or data frame.
#' @param layers Addresses or globs of the layers to take. By default, all.
#' @returns A named list of `dist` objects, labelled with the rows' names. [autoplot()] draws them.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("sentence-transformers/all-MiniLM-L6-v2")
#' words <- c("cat", "dog", "horse", "red", "green", "blue")
#' distances <- rdm(extract_activations(model, setNames(nm = words), "encoder", "token_mean"))
#' plot(hclust(distances$encoder))
#' @export
rdm <- function(x, distance = "correlation", layers = NULL, progress = interactive(),
                max_bytes = NULL) {
  found <- call_python(
    "rdm",
    x = as_representations(x), distance = as_string(distance), layers = as_strings(layers),
    progress = as_progress(progress), max_bytes = as_bytes(max_bytes)
  )
  as_dist <- function(cells) {
    structure(
      nan_as_na(as.vector(cells)),
      Size = as.integer(found$size), Labels = found$row_names, Diag = FALSE, Upper = FALSE,
      method = distance, class = "dist"
    )
  }
  new_result(lapply(found$values, as_dist), c("torchhooks_rdm", "list"))
}

#' @export
`[.torchhooks_rdm` <- function(x, i) new_result(unclass(x)[i], c("torchhooks_rdm", "list"))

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
    listing_lines(names(x), vapply(utils::head(unclass(x), 20), about, ""))
  ))
  invisible(x)
}
