library(torchhooks)

heading <- function(text) cat("\n==", text, "==\n")

model <- load_model("timm/resnet18.a1_in1k")
files <- c("chelsea.png", "coffee.png", "motorcycle_left.png", "motorcycle_right.png", "rocket.jpg")
photos <- stats::setNames(file.path(reticulate::import("skimage")$data_dir, files), files)

heading("Each layer's output for five photos")
hooks <- hook_outputs(model)
scores <- with_hooks(hooks, run_model(model, photos))
activations(hooks)
stats::setNames(sub(",.*", "", class_names(model))[max.col(scores)], files)

heading("Which photos are alike at layer4? Correlation distances")
features <- function(model) extract_activations(model, photos, "layer*", pool = "patch_mean")
round(rdm(features(model))$layer4, 2)

heading("How alike are its layers to those of an untrained copy?")
set_seed(1)
untrained <- load_model("timm/resnet18.a1_in1k", pretrained = FALSE)
compare_layers(features(model), features(untrained))

heading("Surprisal in bits")
gpt <- load_model("distilbert/distilgpt2")
surprisal(gpt, "I drink my coffee with cream and socks.")

heading("Which tokens make it say ' Italy' rather than ' Spain'?")
choice <- versus(" Italy", " Spain")
attribution(gpt, "Rome is the capital of", choice)

heading("Which heads carry that? The share that each restores, from Madrid to Rome")
heads <- patch_sweep(
  gpt, "The capital Madrid is in", choice, "transformer.h.*.attn:heads",
  source = "The capital Rome is in", by = "head"
)
utils::head(heads[order(-heads$recovered), ], 3)

heading("A report")
cat(model_report(model, photos, "demo-report.html"), "\n")
