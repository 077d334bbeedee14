# The table of a 7-billion-parameter configuration, from the start of R.
folder <- tempfile()
dir.create(folder)
writeLines(con = file.path(folder, "config.json"), '{
  "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000,
  "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "max_position_embeddings": 4096
}')
info <- torchhooks::layer_info(torchhooks::load_model(folder, device = "meta"), input_size = 2048)
seconds <- proc.time()[["elapsed"]]
stopifnot(sum(info$params) == 6738415616)
peak <- reticulate::import("measure")$memory("VmHWM")
cat(
  sprintf("\nLlama 7B on 2,048 tokens: %d rows in %.1f s and %.0f MB\n", nrow(info), seconds, peak)
)
