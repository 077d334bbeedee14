write_project <- function(env = parent.frame()) {
  folder <- withr::local_tempdir(.local_envir = env)
  writeLines(c(
    "from torch import nn",
    "class Net(nn.Sequential):",
    "    def __init__(self, widths, bias, drop=0.5, options=None):",
    "        pairs = zip(widths, widths[1:])",
    "        super().__init__(*(nn.Linear(*pair, bias) for pair in pairs), nn.Dropout(drop))",
    "        self.given = repr((widths, drop, options))"
  ), file.path(folder, "model.py"))
  folder
}

test_that("weights load into a source's class, with R's doubles as arguments", {
  torch <- use_python()
  withr::local_dir(write_project())
  plain <- torch$nn$Sequential(torch$nn$Linear(4L, 3L), torch$nn$Linear(3L, 2L))
  torch$save(list(epoch = 1, model = plain$state_dict()), "réseau.pt")
  args <- list(widths = c(4, 3, 2), bias = TRUE, drop = 0, options = list(k = list(3), none = NULL))
  model <- load_model("réseau.pt", source = "model.py", architecture = "Net", args = args)
  expect_equal(run_model(model, iris[1:4]), run_model(plain, iris[1:4]))
  expect_equal(model$given, "([4, 3, 2], 0.0, {'k': [3], 'none': None})")
  expect_output(print(model), "<Net> 23 parameters")

  expect_error(load_model("réseau.pt"), "only weights", class = "torchhooks_model_error")
  expect_error(load_model("reseau.pt"), "Did you mean", class = "torchhooks_model_error")
  expect_error(load_model("réseau.pt", architecture = plain, args = list(a = NA)), "missing values")
  expect_error(load_model("réseau.pt", architecture = plain, args = c(a = 1)), "must be a list")
  expect_error(load_model("réseau.pt", architecture = mean), "a Python class or a module")
  expect_error(load_model(), "`name`")
})

test_that("an exported Learner needs trust, and takes data frames", {
  made <- iris_learner()
  made$learn$export()
  file <- file.path(as.character(made$learn$path), "export.pkl")
  expect_error(load_model(file), "runs any code", class = "torchhooks_model_error")
  learn <- load_model(file, trust = TRUE)
  expect_equal(class_names(learn), levels(iris$Species))
  expect_equal(run_model(learn, made$data), run_model(made$learn, made$data))
  expect_s3_class(layer_info(learn), "data.frame")
})

test_that("NA stays missing on its way into a Learner", {
  use_python()
  tabular <- reticulate::import("fastai.tabular.all")
  data <- tibble::tibble(
    count = c(1L, NA, 3L, 2L, 2L, 4L), flag = c(TRUE, NA, FALSE, TRUE, TRUE, FALSE),
    town = factor(c("Ayr", "Évry", NA, "Ayr", "Ayr", "Ayr")), y = 1:6 / 2
  )
  frame <- as_pandas(data)
  expect_equal(reticulate::py_to_r(frame$isna()$sum()$tolist()), c(1, 1, 1, 0))
  loaders <- tabular$TabularDataLoaders$from_df(
    frame,
    path = withr::local_tempdir(), procs = list(tabular$FillMissing, tabular$Categorify),
    cat_names = list("town", "flag"), cont_names = list("count"), y_names = "y",
    valid_idx = list(5L), bs = 2L
  )
  input <- model_input(tabular$tabular_learner(loaders, layers = list(2L)), data)
  expect_equal(input$x_cont[, 1], c(1, 2, 3, 2, 2, 4))
  expect_equal(input$x_cat[, 2], c(2, 0, 1, 2, 2, 1))
  expect_error(as_pandas(tibble::tibble(a = list(1))), "plain vectors")
})

test_that("a class map says which layer it chose, and blocks can be selected", {
  model <- resnet()
  expect_length(find_layers(model, "(blocks)"), 8)
  map <- grad_cam(model, array(1, c(1, 3, 64, 64)))
  expect_equal(attr(map, "layer"), "layer4")
  expect_output(print(map), "at layer4")
})
