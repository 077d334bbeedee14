#' A model as a graph
#'
#' Follows the tensors through one pass of a copy of the model. It needs no weights, so it works on
#' a model from `load_model(device = "meta")`.
#'
#' `autoplot()` draws the main flow from the top down, with one node on each line, with igraph's
#' layout. It leaves out masks, reshaping and dropout, draws repeated blocks once, and in a long
#' model joins layers that simply follow each other. Without a `depth`, it takes the smallest depth
#' that shows a skip connection.
#'
#' @inheritParams find_ops
#' @param depth A module call this deep is one node, as in [layer_info()]. By default only modules
#'   that call no other modules become nodes.
#' @returns A list of two tibbles.
#'   * `nodes`, in call order: the address `layer`; `kind` (`"input"`, `"module"`, `"operation"`
#'     or `"output"`); `type`, which is the class, the operation or the argument; `depth`; `shape`.
#'     The first input is `"(model):input"`, and any others have their argument's name after that.
#'   * `edges`: `from` and `to`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true" && requireNamespace("igraph")
#' graph <- model_graph(load_model("timm/resnet18.a1_in1k", device = "meta"))
#' subset(graph$edges, to == "layer1.0:add")
#' autoplot(graph)
#' @export
model_graph <- function(model, x = NULL, depth = NULL, batch_size = 32) {
  found <- call_python(
    "model_graph",
    model = as_model(model), x = if (!is.null(x)) as_input(x, model),
    depth = as_count(depth, null = TRUE), batch_size = as_count(batch_size)
  )
  text <- function(...) stats::setNames(rep("character", ...length()), c(...))
  graph <- list(
    nodes = with_shapes(found$nodes$values, c(text("layer", "kind", "type"), depth = "integer")),
    edges = edge_table(found$edges, "character")
  )
  drawing <- list(
    boxes = as_table(found$drawing$boxes$values, text("label", "kind", "shape", "block")),
    links = edge_table(lapply(found$drawing$edges, \(edge) unlist(edge) + 1), "integer"),
    depth = found$drawing$depth
  )
  new_result(graph, "torchhooks_graph", drawing = drawing)
}

edge_table <- function(pairs, type) {
  ends <- function(end) as.vector(unlist(lapply(pairs, `[[`, end)), type)
  tibble::tibble(from = ends(1), to = ends(2))
}

#' @export
print.torchhooks_graph <- function(x, ...) {
  writeLines(paste0("<model graph> ", nrow(x$nodes), " nodes, ", nrow(x$edges), " edges"))
  print(x$nodes, ...)
  invisible(x)
}
