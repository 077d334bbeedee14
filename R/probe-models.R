#' The predictions and weights of probes
#'
#' With `keep = TRUE`, [probe_layers()] keeps each layer's model as plain data, which survives
#' `saveRDS()`. Of these functions, only `predict()` needs Python.
#'
#' `fitted()` gives the *held-out* predictions that were scored, each from a model that did not see
#' its fold, and `residuals()` gives the outcome minus those predictions. `coef()` and `predict()`
#' use one further model, which is fitted to all rows, any fixed test set included. So never score
#' `predict()` on rows of `x`.
#'
#' The weights are on the layer's own scale, so a column of them can go straight into
#' [hook_steer()] if the pool kept the layer's units, as means and single tokens do. Adding `w /
#' sum(w^2)` to a layer raises the probe's prediction by 1. For classes, the weights of each feature
#' sum to zero, and the difference of two columns gives their log odds. Probabilities are as if all
#' classes were equally common. The features of a map are in the order of `pool = "flatten"`, with
#' the last dimension varying fastest.
#'
#' A prediction is the intercept plus the weighted features and covariates. A feature that lies far
#' outside the fitted range is bounded, as in the folds, and `predict()` then gives a warning.
#'
#' @param object The result of `probe_layers(keep = TRUE)`.
#' @param layer The name of a layer. It is needed if there are several.
#' @param type For classes, `"class"` for the likeliest or `"prob"` for the probabilities.
#' @param of `"features"`, `"covariates"` or `"intercept"`.
#' @param new Features that were made like those of the fit, with the same pool and seed:
#'   activations, a store, a list, or the layer's array. Columns with names are matched by name.
#' @param covariates The new rows' covariates, if the fit had any.
#' @param ... Not used.
#' @returns `fitted()` and `predict()` give a value for each row, token or word, with `NA` where
#'   there is none: a factor, a vector, or a matrix with the outcome's columns or the classes.
#'   `coef()` gives a matrix `[feature, column or class]`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' probes <- probe_layers(list(sepals = iris[1:2], petals = iris[3:4]), iris$Species, keep = TRUE)
#' table(iris$Species, fitted(probes, "sepals"))
#' coef(probes, "petals")
#' predict(probes, data.frame(Petal.Length = 5, Petal.Width = 1.7), "petals", type = "prob")
#' @exportS3Method stats::fitted
fitted.torchhooks_probes <- function(object, layer = NULL, type = "class", ...) {
  rlang::check_dots_empty()
  kept <- kept_in(object)
  as_predictions(fit_of(object, layer)$fitted, kept$names, object, type)
}

#' @rdname fitted.torchhooks_probes
#' @exportS3Method stats::coef
coef.torchhooks_probes <- function(object, layer = NULL, of = "features", ...) {
  rlang::check_dots_empty()
  fit <- fit_of(object, layer)
  of <- rlang::arg_match0(of, c("features", "covariates", "intercept"))
  weights <- switch(of,
    features = `rownames<-`(fit$coef, fit$feature_names),
    covariates = `rownames<-`(fit$covariate_coef, fit$covariate_names),
    intercept = rbind(intercept = as.vector(fit$intercept))
  )
  by_output(weights, rownames(weights), object)
}

#' @rdname fitted.torchhooks_probes
#' @exportS3Method stats::predict
predict.torchhooks_probes <- function(object, new, layer = NULL, covariates = NULL, type = "class",
                                      ...) {
  rlang::check_dots_empty()
  rlang::check_required(new)
  fit <- fit_for_python(fit_of(object, layer))
  found <- call_python(
    "probe_predictions",
    fit = fit, new = as_representations(new),
    covariates = as_covariates(covariates, kept_in(object)$coding)
  )
  as_predictions(found$values, found$row_names, object, type)
}

#' @rdname fitted.torchhooks_probes
#' @exportS3Method stats::residuals
residuals.torchhooks_probes <- function(object, layer = NULL, ...) {
  rlang::check_dots_empty()
  check_that(is.null(attr(object, "classes")), "probes of numbers", object, "object", environment())
  kept <- kept_in(object)
  as_predictions(kept$observed - fit_of(object, layer)$fitted, kept$names, object, "class")
}

kept_models <- function(found, outcome, coding) {
  levels <- if (is.factor(outcome)) readable_names(levels(outcome))
  list(
    fits = found$fits, observed = found$observed, groups = found$groups, names = found$case_names,
    columns = colnames(outcome), levels = union(levels, found$classes), coding = coding,
    scores = stats::setNames(nan_as_na(found$values$score), found$values$layer)
  )
}

kept_in <- function(object, call = rlang::caller_env()) {
  kept <- attr(object, "kept", exact = TRUE)
  if (is.null(kept)) {
    message <- "These probes kept no models. Call `probe_layers()` with `keep = TRUE`."
    abort_torchhooks("argument", message, call = call)
  }
  check_one_result(object, "score", kept$scores, call)
  kept
}

# `rbind()` keeps the attributes of the first table alone.
is_one_result <- function(table, column, known) {
  layers <- table[["layer"]]
  !is.null(layers) && !anyDuplicated(layers) && all(layers %in% names(known)) &&
    isTRUE(all.equal(table[[column]], unname(known[layers])))
}

check_one_result <- function(table, column, known, call) {
  if (!is_one_result(table, column, known)) {
    abort_torchhooks("argument", c(
      "The table's lines are not those of one result, or their numbers were changed.",
      i = "To take several models together, give them in one call, as `list(a = ..., b = ...)`."
    ), call = call)
  }
}

fit_of <- function(object, layer, call = rlang::caller_env()) {
  fits <- kept_in(object, call)$fits
  layer <- layer %||% object$layer
  if (length(layer) > 1) {
    message <- paste0("Choose one `layer`, such as '", object$layer[[1]], "'.")
    abort_torchhooks("argument", message, call = call)
  }
  check_layers_known(as_string(layer, call = call), names(fits), call)
  fits[[layer]]
}

fit_for_python <- function(fit) {
  for (field in c("feature_names", "covariate_names")) {
    fit[field] <- list(if (!is.null(fit[[field]])) as.list(fit[[field]]))
  }
  fit$shape <- as.list(as.integer(fit$shape))
  fit
}

# Labels `[anything, column or class]`, with the classes in the order of the user's levels.
by_output <- function(values, names, object) {
  kept <- attr(object, "kept", exact = TRUE)
  classes <- attr(object, "classes", exact = TRUE)
  values <- nan_as_na(values)
  if (!is.null(c(names, classes, kept$columns))) {
    dimnames(values) <- list(names, classes %||% kept$columns)
  }
  if (is.null(classes)) values else values[, intersect(kept$levels, classes), drop = FALSE]
}

as_predictions <- function(values, names, object, type, call = rlang::caller_env()) {
  type <- rlang::arg_match0(type, c("class", "prob"), error_call = call)
  classes <- attr(object, "classes", exact = TRUE)
  if (!is.null(classes) && type == "class") {
    likeliest <- stats::setNames(classes[max.col(values, "first")], names)
    return(factor(likeliest, attr(object, "kept", exact = TRUE)$levels))
  }
  is_vector <- is.null(classes) && is.null(attr(object, "columns", exact = TRUE))
  labelled <- by_output(values, names, object)
  if (is_vector) stats::setNames(labelled[, 1], names) else labelled
}
