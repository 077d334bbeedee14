# A new user's first calls, on a Python that reticulate provides. It downloads several GB.
library(torchhooks)

# Python is already running when each later feature asks for its packages.
stopifnot(to_array(to_tensor(2) * 2) == 4)
photo <- file.path(R.home("doc"), "html", "logo.jpg")
for (name in c("facebook/dinov2-small", "facebook/detr-resnet-50", "timm/resnet18.a1_in1k")) {
  stopifnot(is.finite(unlist(run_model(load_model(name), photo)[1])))
}

store <- tempfile()
tone <- as_sounds(sin(1:8000), rate = 8000)
model <- load_model("facebook/wav2vec2-base-960h")
extract_activations(model, tone, "wav2vec2.encoder", "token_mean", path = store)
stopifnot(identical(dim(read_activations(store)[[1]]), c(1L, 768L)))
print(reticulate::py_require())
