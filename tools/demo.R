library(torchhooks)

heading <- function(text) cat("\n==", text, "==\n")

model <- load_model("timm/resnet18.a1_in1k")
files <- c("chelsea.png", "coffee.png", "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg")
photos <- stats::setNames(file.path(reticulate::import("skimage")$data_dir, files), files)

heading("The layers")
print(layer_info(model, input_size = c(3, 224, 224)), depth = 2, width = 100)

heading("Each layer's output for five photos")
hooks <- hook_outputs(model)
scores <- with_hooks(hooks, run_model(model, photos))
activations(hooks)

heading("The top classes")
labels <- sub(",.*", "", class_names(model))
for (i in seq_along(photos)) {
  chance <- proportions(exp(scores[i, ]))
  top <- utils::head(order(chance, decreasing = TRUE), 3)
  cat(format(files)[[i]], toString(sprintf("%s %.0f%%", labels[top], 100 * chance[top])), "\n")
}

heading("Principal components of the features of layer4")
features <- extract_activations(model, photos, "layer4", pool = "spatial_mean")
round(stats::prcomp(features$layer4)$x[, 1:3], 2)

heading("A report")
cat(model_report(model, photos, "demo-report.html"), "\n")
