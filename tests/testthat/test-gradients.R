test_that("targets start at 1, so which.max() is the predicted class", {
  model <- in_place_model()
  gradient <- function(target) layer_gradients(model, cbind(c(3, -1)), "0", target)[["0"]]
  expect_identical(gradient(1), rbind(c(1, 0), 0))
  expect_identical(gradient(NULL), gradient(max.col(run_model(model, cbind(c(3, -1))))))
  expect_identical(gradient(function(output) output$sum(1L) * 2), diag(2) * 2)
  expect_error(gradient(3), "no class 3")
  expect_error(gradient(function(output) rowSums(to_array(output))), "must compute a tensor")
})

test_that("grad_cam() keeps the picture and the class", {
  cam <- grad_cam(resnet(), photos()[1:2], "layer4", c("tabby", "espresso"))
  expect_identical(dim(cam), c(2L, 224L, 224L))
  expect_identical(apply(cam, 1, max), c(cat = 1, coffee = 1))
  expect_identical(dim(attr(cam, "image")), c(2L, 3L, 224L, 224L))
  expect_identical(grad_cam(resnet(), photos()[1:2], "layer4", attr(cam, "target")), cam)
  expect_output(print(cam), "cat: tabby")
})

test_that("per-sample gradients are the scores of a Poisson glm", {
  torch <- use_python()
  fit <- stats::glm(breaks ~ wool + tension, stats::poisson, warpbreaks, epsilon = 1e-12)
  model <- torch$nn$Linear(4L, 1L, bias = FALSE)
  model$weight$data <- to_tensor(rbind(stats::coef(fit)), "float64")
  scores <- unname(sandwich::estfun(fit))
  x <- stats::model.matrix(fit)
  for (loss in list(torch$nn$PoissonNLLLoss(), function(output, y) output$exp() - y * output)) {
    found <- per_sample_grads(model, x, warpbreaks$breaks, loss)
    expect_equal(-unname(found$weight[, 1, ]), scores, ignore_attr = TRUE)
    norms <- per_sample_norms(model, x, warpbreaks$breaks, loss)
    expect_equal(unname(norms[, "weight"]), sqrt(rowSums(scores^2)))
  }
})
