# Pooled features from R, beside the loops that one would write with reticulate.
source("bench/measure.R")
torch <- reticulate::import("torch")
set.seed(1)
invisible(torch$set_grad_enabled(FALSE))

resnet <- load_model("timm/resnet18.a1_in1k")
images <- array(stats::rnorm(128 * 3 * 224 * 224), c(128, 3, 224, 224))

by_hand <- function() {
  pooled <- list()
  handle <- resnet$layer2$register_forward_hook(function(module, input, output) {
    pooled[[length(pooled) + 1]] <<- output$mean(list(2L, 3L))$numpy()
    NULL
  })
  on.exit(handle$remove())
  for (rows in split(1:128, rep(1:4, each = 32))) {
    resnet(torch$tensor(images[rows, , , ], dtype = torch$float32)$contiguous())
  }
  do.call(rbind, pooled)
}
ours <- function() extract_activations(resnet, images, "layer2", "spatial_mean")$layer2
expect_close(ours(), by_hand())
compare("Pooled layer2 of 128 images", list(`reticulate loop` = by_hand, torchhooks = ours))

minilm <- load_model("sentence-transformers/all-MiniLM-L6-v2")
tokenizer <- reticulate::import("transformers")$AutoTokenizer$from_pretrained(minilm$name_or_path)
words <- c("the", "model", "river", "gives", "green", "numbers", "under", "a", "quiet", "bridge")
sizes <- pmax(1, round(stats::rlnorm(256, log(20), 0.7)))
sentences <- vapply(sizes, function(n) paste(sample(words, n, TRUE), collapse = " "), "")

in_order <- function() {
  embed <- function(batch) {
    tokens <- tokenizer(batch, padding = TRUE, return_tensors = "pt")
    states <- minilm(tokens$input_ids, tokens$attention_mask)$last_hidden_state
    mask <- tokens$attention_mask$unsqueeze(-1L)
    ((states * mask)$sum(1L) / mask$sum(1L))$numpy()
  }
  do.call(rbind, lapply(split(sentences, rep(1:8, each = 32)), embed))
}
ours <- function() extract_activations(minilm, sentences, "encoder", "token_mean")$encoder
expect_close(ours(), in_order())
compare("MiniLM embeddings of 256 sentences", list(`in-order loop` = in_order, torchhooks = ours))
