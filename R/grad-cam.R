#' Where the input supports a class
#'
#' Class activation maps weigh a layer's feature maps by the gradient of the target's score. They
#' are coarse, and take one forward and backward pass. They work for signals, pictures and volumes,
#' and for a vision transformer's tokens. For single pixels, words or columns, use [attribution()].
#'
#' A classifier with a single logit predicts the negative class where that logit is below zero.
#' Without a `target`, the map is then of the negative class, and the result says so. `target = 1`
#' always explains the logit itself; give it for a regression.
#'
#' @inheritParams layer_gradients
#' @param layer The address of one layer that gives feature maps or a vision transformer's tokens.
#'   By default it is the last such layer on which the prediction depends, and the result says
#'   which. For a transformer that reads its class token, that is the last block's first norm.
#' @param method What multiplies each value: for `"gradcam"` its channel's mean gradient, for
#'   `"hirescam"` its own gradient, and for `"layercam"` its own gradient where that is positive.
#' @returns An array shaped as the model's input without its channels, such as
#'   `[row, height, width]`. Each map is zero where nothing supports the target, and 1 at its peak.
#'   The attributes are `image`, the input as the model saw it (`[row, channel, ...]`, from 0 to 1),
#'   `layer`, `method`, and for each row `target`, `label` and, for a single logit, `negative`.
#'   [autoplot()] draws the maps over the input, with any [target_box()] or [target_region()].
#' @references Selvaraju et al. (2017). Grad-CAM: Visual explanations from deep networks via
#'   gradient-based localization. *ICCV*.
#'
#'   Draelos and Carin (2020). Use HiResCAM instead of Grad-CAM for faithful explanations of
#'   convolutional neural networks. *arXiv:2011.08891*.
#'
#'   Jiang et al. (2021). LayerCAM: Exploring hierarchical class activation maps for localization.
#'   *IEEE Transactions on Image Processing*, 30.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("timm/resnet18.a1_in1k")
#' picture <- file.path(R.home("doc"), "html", "logo.jpg")
#' grad_cam(model, picture)
#' autoplot(grad_cam(model, picture, "layer2", method = "layercam"))
#' @export
grad_cam <- function(model, x, layer = NULL, target = NULL, batch_size = 32, max_bytes = NULL,
                     method = "gradcam", progress = interactive()) {
  found <- call_python(
    "grad_cam",
    model = as_model(model), x = as_input(x, model), layer = as_string(layer, null = TRUE),
    target = as_target(target, x = x), batch_size = as_count(batch_size),
    max_bytes = as_bytes(max_bytes), row_names = input_row_names(x), method = as_string(method),
    progress = as_progress(progress)
  )
  rownames(found$values) <- found$row_names
  if (!is_python(x) && identical(dim(x), dim(found$image))) {
    dimnames(found$image) <- dimnames(x)
  }
  new_result(
    found$values, c("torchhooks_cam", class(found$values)),
    image = found$image, target = if (!is.null(found$target)) found$target + 1, label = found$label,
    method = method, negative = found$negative, layer = found$layer, box = found$box,
    region = found$region, given = if (is_made_target(target)) plain_arguments(target)
  )
}

cam_axes <- function(x) {
  spatial <- switch(length(dim(x)) - 1,
    NA,
    c("height", "width"),
    c(NA, "height", "width")
  )
  list(`(model)` = c("row", spatial))
}

#' @export
print.torchhooks_cam <- function(x, ...) {
  heading <- paste(c(explained_heading(x), sprintf("at %s", attr(x, "layer"))), collapse = " ")
  lines <- c(heading, listing_lines(explained_titles(x), rep("", nrow(x))))
  writeLines(trimws(lines, "right"))
  invisible(x)
}
