# A float32 tensor of 64x64x56x56: 51 MB in torch, and 103 MB in R.
source("bench/measure.R")

torch <- reticulate::import("torch")
tensor <- torch$randn(64L, 64L, 56L, 56L)
values <- tensor$numpy()
stopifnot(identical(to_array(tensor), values), torch$equal(to_tensor(values), tensor))

compare("Tensor to R", rounds = 15, list(
  reticulate = function() tensor$numpy(),
  torchhooks = function() to_array(tensor)
))
compare("R to tensor", rounds = 15, list(
  reticulate = function() torch$tensor(values, dtype = torch$float32)$contiguous(),
  torchhooks = function() to_tensor(values)
))
