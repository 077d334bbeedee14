#' Pools that keep more than a mean, and less than every value
#'
#' A mean over a map forgets where things are, and a flattened map can have a million numbers. These
#' pools lie between the two. Give them as `pool` to [extract_activations()] or a [Recorder()]. A
#' store that was begun with other settings cannot be resumed.
#'
#' `pool_grid()` averages each channel over `n` by `n` cells, and gives `[row, channel * n * n]` in
#' the order of `"flatten"`. The patches of a vision transformer count as maps, without its class
#' token. Where `n` does not divide a side, the cells overlap, as in torch's adaptive pooling.
#'
#' `pool_random()` projects each flattened row to `[row, k]`. Every number is added to four random
#' outputs, with random signs. That keeps Euclidean distances between rows, with a relative error of
#' about `1 / sqrt(2 * k)`. It does not keep a row's mean, so correlation distances come out close
#' to the cosine distances of the whole rows. Rows should have one shape, which texts rarely do.
#'
#' @param n The number of cells along each side.
#' @param k The number of outputs.
#' @param seed The seed of the projection. The projection is the same in every session, whatever
#'   [set_seed()] says, so that features of different calls can be joined.
#' @returns A description of the pool, which is plain data.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Conv2d(3L, 8L, 3L), nn$ReLU())
#' pictures <- array(runif(2 * 3 * 18 * 18), c(2, 3, 18, 18))
#' extract_activations(model, pictures, pool = list("0" = pool_grid(2), "1" = pool_random(100)))
#' @export
pool_grid <- function(n) {
  sizes <- c(n = as_count(n))
  new_pool("pool_grid", sizes)
}

#' @rdname pool_grid
#' @export
pool_random <- function(k, seed = 1) {
  sizes <- c(k = as_count(k), seed = as_count(seed, 0))
  new_pool("pool_random", sizes)
}

new_pool <- function(maker, sizes) new_result(list(maker = maker, sizes = sizes), "torchhooks_pool")

#' @export
print.torchhooks_pool <- function(x, ...) {
  writeLines(paste0("<Pool> ", x$maker, "(", toString(paste(names(x$sizes), "=", x$sizes)), ")"))
  invisible(x)
}

as_pool <- function(x, arg, call) {
  is_bare <- identical(x, pool_grid) || identical(x, pool_random)
  check_that(!is_bare, "a call with its size, such as `pool_grid(2)`", x, arg, call)
  if (inherits(x, "torchhooks_pool")) {
    return(call_python(x$maker, !!!as.list(x$sizes), .live = TRUE, .call = call))
  }
  as_name_or_function(x, "value", arg, call)
}
