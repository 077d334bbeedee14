test_that("operations are listed by address, and those can be hooked", {
  ops <- find_ops(resnet(), photos(), "layer2.*")
  expect_identical(ops$layer, c("layer2.0:add", "layer2.1:add"))
  expect_identical(ops$shape[[1]], c(3L, 128L, 28L, 28L))
  found <- extract_activations(resnet(), photos(), c("layer2.1:add", "layer2.1"))
  expect_identical(pmax(found$`layer2.1:add`, 0), found$layer2.1)
  expect_identical(nrow(find_ops(resnet(), layers = "layer2")), 0L)
})

test_that("blocks and heads count from 1", {
  model <- encoder()
  x <- array(rnorm(24), c(2, 3, 4))
  parts <- transformer_parts(model, x)
  expect_identical(unique(parts$block), 1:2)
  heads <- subset(parts, part == "heads")$layer[[2]]
  found <- with_hooks(hook_ablate(model, heads, units = 2), extract_activations(model, x, heads))
  expect_identical(apply(found[[1]] == 0, 2, all), c(FALSE, TRUE))
})

test_that("attention maps have names, tokens and padding, and roll out", {
  maps <- attention_maps(minilm(), c(a = "A cat.", b = "No"), "encoder.layer.*")
  expect_named(maps, paste0("encoder.layer.", 0:5, ":pattern"))
  expect_identical(axes(maps)[[1]], c("row", "head", "query", "key"))
  expect_equal(rowSums(maps[[1]]["b", 1, , ], na.rm = TRUE), c(1, 1, 1, 0, 0), tolerance = 1e-6)
  step <- function(pattern) (colMeans(pattern["a", , , ]) + diag(5)) / 2
  rolled <- attention_rollout(maps[1:2])
  expect_equal(rolled["a", , ], step(maps[[2]]) %*% step(maps[[1]]), tolerance = 1e-6)
  expect_identical(is.na(rolled["b", , ]), is.na(maps[[1]]["b", 1, , ]))
  expect_identical(token_table(rolled), token_table(maps))
  expect_output(print(rolled), "2x5x5")
  expect_error(attention_rollout(list(maps[[1]][, , 1:2, ])), "one sequence")

  saved <- unserialize(serialize(maps, NULL))
  plot <- autoplot(saved, "encoder.layer.1", row = 2, heads = 3)
  expect_identical(plot$data$weight, c(maps[[2]][2, 3, 1:3, 1:3]))
  expect_identical(ggplot2::get_guide_data(plot, "x")$.label, c("[CLS]", "no", "[SEP]"))
  expect_identical(nrow(autoplot(rolled)$data), 25L)
  expect_error(autoplot(maps, heads = 13), "from 1 to 12")
})

test_that("a class token's attention lies on its patches", {
  use_python()
  timm <- reticulate::import("timm")
  model <- timm$create_model("test_vit", img_size = c(32L, 48L))
  maps <- attention_maps(model, array(runif(3 * 32 * 48), c(1, 3, 32, 48)))
  drawn <- autoplot(maps, 1, heads = 2)$data
  weights <- maps[[1]][1, 2, 1, -1]
  expect_equal(drawn$weight[order(drawn$y, drawn$x)], weights / max(weights))
  expect_identical(c(max(drawn$y), max(drawn$x)), 2:3)
})

test_that("a graph is two tables, and draws its skips and repeats", {
  skip_if_not_installed("igraph")
  graph <- model_graph(resnet(), depth = 3)
  expect_setequal(subset(graph$edges, to == "layer1.0:add")$from, c("maxpool", "layer1.0.bn2"))
  expect_in(c(graph$edges$from, graph$edges$to), graph$nodes$layer)
  expect_output(print(graph), "<model graph> \\d+ nodes")
  plot <- autoplot(unserialize(serialize(graph, NULL)))
  expect_identical(ggplot2::layer_data(plot, 2)$label, "\u00d72")
  paths <- plot$layers[[3]]$data
  expect_length(unique(paths$link[paths$kind == "Skip"]), 4)
  expect_identical(nrow(ggplot2::layer_data(autoplot(model_graph(linear(1))), 2)), 3L)
})
