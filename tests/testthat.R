library(testthat)
library(torchhooks)

test_check("torchhooks")
