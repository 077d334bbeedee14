#' How alike are two sets of layers?
#'
#' Compares every layer of `x` with every layer of `y`, which may be another model's layers or your
#' own data, such as voxels or similarity judgements. Both must describe the same rows (stimuli).
#'
#' @section Methods:
#' `"cka"` is linear centred kernel alignment with the unbiased HSIC. It is 1 for layers that differ
#' only by rotation and overall scale, and near 0 for unrelated ones, however wide they are. It can
#' be slightly negative, and needs 4 rows. It is exact for any number of rows, in bounded memory.
#'
#' `"rsa"` is Spearman's correlation between the two layers' distances among rows, as in [rdm()].
#' It takes 3 to 5,000 rows. Distances that differ only by rounding are ties. Pairs that are `NA`
#' in a `dist` are left out, and both sides are ranked without them.
#'
#' The bootstrap resamples rows, leaves out the pairs of a row and its own copy, and gives
#' percentile intervals. It takes at most 2,000 rows, and [set_seed()] makes it repeatable. Near
#' zero the intervals are wider than they need to be.
#'
#' @section Rows and units:
#' Everything after a layer's first dimension is its features, so maps need no pooling. Texts of
#' unequal length do need pooling, since padding counts as missing. Other missing values are an
#' error, except in the rows that `on_error = "skip"` could not read, which are left out with a
#' warning.
#'
#' Where both sides have row names, rows are matched by name, and a name on only one side is an
#' error. If features come from unnamed files or texts, and the other side has those files or texts
#' as row names, rows are matched by the files or texts. Otherwise rows are matched by order.
#'
#' Several models go into one named list, as in `list(resnet = a, vit = b)`. Their layers are then
#' called `resnet/layer4` and so on, and plots give each model a panel.
#'
#' Constant units do no harm. A layer for which the measure is undefined, such as one whose rows are
#' all alike, gives `NA` and a warning.
#'
#' @param x,y Activations, the path of a store, a named list of those or of matrices, or one matrix
#'   or data frame. In place of any matrix there may be a `dist`; a symmetric matrix with a zero
#'   diagonal counts as a `dist`. CKA takes only a `dist` whose `method` is `"euclidean"`.
#' @param method `"cka"` or `"rsa"`.
#' @param distance `"correlation"` (1 less Pearson's r), `"cosine"` or `"euclidean"`. In
#'   `compare_layers()` it is for RSA.
#' @param bootstrap The number of resamples for intervals, such as 1000. With 0 there are none.
#' @param level The intervals' confidence level.
#' @param layers,y_layers Addresses or globs of the layers to take. By default, all. Without `y`,
#'   `y_layers` is by default `layers`.
#' @param max_bytes Work that would hold more than this many bytes in memory is refused. By default,
#'   a quarter of the memory.
#' @inheritParams extract_activations
#' @returns A matrix `[layer of x, layer of y]`, in call order. After a bootstrap, its attributes
#'   `lower` and `upper` are such matrices too. `as.data.frame()` gives the columns `x`, `y`,
#'   `similarity`, and any `lower` and `upper`. [autoplot()] draws it.
#' @references Kornblith, Norouzi, Lee and Hinton (2019). Similarity of neural network
#'   representations revisited. *ICML*.
#'
#'   Song et al. (2012). Feature selection via dependence maximization. *JMLR* 13.
#'
#'   Kriegeskorte, Mur and Bandettini (2008). Representational similarity analysis. *Frontiers in
#'   Systems Neuroscience* 2.
#' @seealso [compare_subjects()], [layer_differences()], [probe_layers()],
#'   [top_rows()], `vignette("comparing")`
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 16L), nn$ReLU(), nn$Linear(16L, 3L))
#' features <- extract_activations(model, iris[1:4])
#' compare_layers(features)
#'
#' same_species <- dist(model.matrix(~ Species - 1, iris))
#' compare_layers(features, same_species, "rsa", bootstrap = 100)
#' @export
compare_layers <- function(x, y = x, method = "cka", distance = "correlation", bootstrap = 0,
                           level = 0.95, layers = NULL, y_layers = NULL, progress = interactive(),
                           max_bytes = NULL) {
  check_that(!is.null(y), "activations, a store's path, a matrix or a dist", y, "y", environment())
  sides <- list(side_names(x, substitute(x)), side_names(y, substitute(y)))
  sides <- if (missing(y)) sides[c(1, 1)] else sides
  found <- call_python(
    "compare_layers",
    x = as_representations(x), y = if (!missing(y)) as_representations(y),
    method = as_string(method), distance = as_string(distance),
    bootstrap = as_count(bootstrap, 0), level = as_number(level), layers = as_strings(layers),
    y_layers = as_strings(y_layers), progress = as_progress(progress),
    max_bytes = as_bytes(max_bytes)
  )
  named <- function(values) {
    if (!is.null(values)) `dimnames<-`(nan_as_na(values), list(found$x_layers, found$y_layers))
  }
  new_result(
    named(found$values), c("torchhooks_similarity", "matrix", "array"),
    method = method, distance = if (method == "rsa") distance, rows = found$rows,
    lower = named(found$lower), upper = named(found$upper), level = if (bootstrap > 0) level,
    made_by = side_titles(sides), difference_variances = found$difference_variances,
    missing_pairs = if (found$missing_pairs > 0) found$missing_pairs
  )
}

# What a side of a comparison may be called: by its model, and by its variable or its store.
side_names <- function(x, expression) {
  variable <- if (is.name(expression)) as.character(expression)
  list(
    model = if (!is_python(x)) attr(x, "made_by", exact = TRUE),
    own = if (rlang::is_string(x) && is.null(variable)) basename(x) else variable
  )
}

# A trained model and its control have one name, so their variables tell them apart.
side_titles <- function(sides) {
  is_unclear <- identical(sides[[1]]$model, sides[[2]]$model) && !identical(sides[[1]], sides[[2]])
  title <- function(side, otherwise) {
    both <- c(side$model, side$own %||% otherwise)
    if (is_unclear && length(both) == 2) sprintf("%s (%s)", both[[1]], both[[2]]) else both[[1]]
  }
  unlist(Map(title, sides, c("x", "y")))
}

nan_as_na <- function(x) if (anyNA(x)) replace(x, is.nan(x), NA) else x

missing_pairs_text <- function(x) {
  count <- attr(x, "missing_pairs", exact = TRUE)
  if (!is.null(count)) paste0("; ", commas(count), " missing distances left out")
}

similarity_title <- function(x) {
  distance <- attr(x, "distance")
  if (is.null(distance)) "Linear CKA" else paste0("RSA (Spearman, ", distance, " distance)")
}

# Arithmetic and transposing would otherwise keep intervals that no longer belong to the numbers.
#' @export
Ops.torchhooks_similarity <- function(e1, e2) {
  plain <- function(x) if (inherits(x, "torchhooks_similarity")) x[, , drop = FALSE] else x
  operator <- get(get(".Generic"))
  if (missing(e2)) operator(plain(e1)) else operator(plain(e1), plain(e2))
}

#' @export
Math.torchhooks_similarity <- function(x, ...) get(get(".Generic"))(x[, , drop = FALSE], ...)

#' @export
all.equal.torchhooks_similarity <- function(target, current, ...) {
  all.equal(unclass(without_sources(target)), unclass(without_sources(current)), ...)
}

#' @exportS3Method waldo::compare_proxy
compare_proxy.torchhooks_similarity <- function(x, path) {
  list(object = without_sources(x), path = path)
}

#' @export
t.torchhooks_similarity <- function(x) {
  turned <- NextMethod()
  attr(turned, "difference_variances") <- NULL # they pair the layers of `x`
  attr(turned, "made_by") <- rev(attr(x, "made_by", exact = TRUE))
  for (end in intersect(c("lower", "upper"), names(attributes(x)))) {
    attr(turned, end) <- t(attr(x, end))
  }
  turned
}

#' @export
print.torchhooks_similarity <- function(x, digits = 3, ...) {
  cells <- x[, , drop = FALSE]
  number <- function(values) sprintf("%.*f", digits, values)
  cells[] <- number(x)
  level <- attr(x, "level")
  if (!is.null(level)) {
    cells[] <- paste0(cells, " [", number(attr(x, "lower")), ", ", number(attr(x, "upper")), "]")
  }
  writeLines(paste0(
    "<", similarity_title(x), "> ", commas(attr(x, "rows")), " rows",
    if (!is.null(level)) paste0(", with ", 100 * level, "% bootstrap intervals"),
    missing_pairs_text(x)
  ))
  print(cells, quote = FALSE, right = TRUE)
  invisible(x)
}

#' @export
as.data.frame.torchhooks_similarity <- function(x, row.names = NULL, optional = FALSE, ...) {
  cells <- list(similarity = x, lower = attr(x, "lower"), upper = attr(x, "upper"))
  layers <- list(x = rownames(x)[row(x)], y = colnames(x)[col(x)])
  list2DF(c(layers, lapply(Filter(length, cells), as.double)))
}
