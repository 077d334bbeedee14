test_that("a model can be given as `model` wherever one is taken", {
  use_python()
  nn <- reticulate::import("torch.nn")
  net <- nn$Sequential(nn$Conv2d(3L, 2L, 3L), nn$ReLU())
  x <- array(1, c(1, 3, 5, 5))
  same <- list(
    count_params, total_params, has_params, model_sizes, num_features_model, device,
    function(...) names(weight_parameters(...)), function(...) names(bias_parameters(...))
  )
  for (fun in same) {
    expect_equal(fun(model = net), fun(net))
  }
  expect_equal(count_macs(model = net, x), count_macs(net, x))
  expect_equal(count_activations(model = net, input_size = c(3, 5, 5)), 18)
  expect_equal(layer_info(model = net, x), layer_info(net, x))

  freeze(model = net)
  expect_false(total_params(net)$trainable)
  hooks <- hook_outputs(model = net)
  pause_hooks(model = net)
  expect_equal(list_hooks(net)$paused, c(TRUE, TRUE))
  remove_hooks(model = net)
  expect_equal(nrow(list_hooks(net)), 0)
  expect_error(count_params(net, model = net), "another name for `m`")
})

test_that("every first argument that is a model has the alias", {
  exports <- mget(getNamespaceExports("torchhooks"), asNamespace("torchhooks"), inherits = TRUE)
  arguments <- lapply(Filter(is.function, exports), function(fun) names(formals(fun)))
  others <- c("m", "ms", "module", "modules", "learn", "obj")
  lacks_alias <- function(names) any(names[1] %in% others) && !"model" %in% names
  expect_named(Filter(lacks_alias, arguments), "HookCallback") # its modules are the Learner's
  lacks_progress <- function(names) "batch_size" %in% names && !"progress" %in% names
  expect_setequal(names(Filter(lacks_progress, arguments)), c("find_ops", "model_graph"))
})

test_that("a layer's name in the place of `detach` says what to write", {
  use_python()
  net <- reticulate::import("torch.nn")$ReLU()
  expect_error(hook_outputs(net, "layer1"), 'hook_outputs(model, layers = "layer1")', fixed = TRUE)
})

test_that("a sweep says that its positions are where the score is read", {
  model <- gpt2()
  sweep <- function(...) {
    patch_sweep(model, "One, two,", " three", "transformer.h.5", ablate = "zero", ...)
  }
  expect_output(print(sweep(positions = 2)), "read at token 2; this does not limit")
  expect_no_match(format(sweep()), "read at")
})
