#' Keep independent copies of a model
#'
#' A `Snapshot` is an ordered collection of copies, each on the CPU, with a timestamp and an
#' optional label, and without hooks other than those the model needs to work. Unlike a
#' `state_dict()`, a copy does not change when the model trains on. The collection itself is
#' live: `snapshot_add()` and `snapshot_pop()` change it in place.
#'
#' @param ... Models to start with. Their names, if any, become labels.
#' @param snapshot A `Snapshot`.
#' @param model A torch module or a Learner.
#' @param label A string to know the copy by.
#' @param index,from,to A position from 1, or a label.
#' @param buffers If `TRUE`, compare buffers such as running statistics too.
#' @returns `Snapshot()` returns a live `Snapshot`, on which [length()], `[[`, `[`, [as.list()]
#'   and [as.data.frame()] work. An item is the copied model, or a named list of tensors if it was
#'   loaded from a state file. `as.list()` names the items by their labels.
#'
#'   `snapshot_add()` returns the snapshot and `snapshot_restore()` the model, invisibly. A restore
#'   that does not fit changes nothing. `snapshot_pop()` removes an item and returns it.
#'
#'   `snapshot_diff()` returns a tibble with a row per parameter and the columns `parameter`,
#'   `layer`, `elements`, `norm` (at `from`), `distance` (Euclidean), `relative` (their ratio) and
#'   `max_change`, which has an [autoplot()] method.
#' @seealso [snapshot_save()] to write snapshots to disk.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' torch <- reticulate::import("torch")
#' model <- torch$nn$Linear(4L, 3L)
#' snapshot <- Snapshot(start = model)
#'
#' runner <- Runner(model, "cross_entropy", torch$optim$SGD(model$parameters(), lr = 0.1))
#' losses <- run_batches(runner, iris[1:4], iris$Species)
#' snapshot_add(snapshot, model, "trained")
#' snapshot_diff(snapshot, "start", "trained")
#'
#' snapshot_restore(snapshot, model, "start")
#' trained <- snapshot_pop(snapshot)
#' @export
Snapshot <- function(...) {
  models <- rlang::list2(...)
  snapshot <- new_snapshot(call_python("Snapshot", .live = TRUE))
  labels <- rlang::names2(models)
  for (i in seq_along(models)) {
    snapshot_add(snapshot, as_model(models[[i]], "..."), if (nzchar(labels[[i]])) labels[[i]])
  }
  snapshot
}

new_snapshot <- function(object) new_live(object, "torchhooks_snapshot")

as_snapshot <- function(snapshot, call = rlang::caller_env()) {
  check_class(snapshot, "torchhooks.state.snapshot.Snapshot", "a Snapshot", call = call)
  check_alive(snapshot, call)
  snapshot
}

as_item <- function(index, snapshot, arg = rlang::caller_arg(index), call = rlang::caller_env()) {
  if (length(snapshot) == 0) {
    abort_torchhooks("argument", "The snapshot is empty.", call = call)
  }
  if (is.character(index)) as_string(index, FALSE, arg, call) else as_index(index, arg, call)
}

#' @rdname Snapshot
#' @export
snapshot_add <- function(snapshot, model, label = NULL) {
  label <- as_string(if (is.numeric(label)) as.character(label) else label, null = TRUE, "label")
  call_python("snapshot_add", self = as_snapshot(snapshot), model = as_model(model), label = label)
  invisible(snapshot)
}

#' @rdname Snapshot
#' @export
snapshot_pop <- function(snapshot, index = length(snapshot)) {
  call_python(
    "snapshot_pop",
    self = as_snapshot(snapshot), index = as_item(index, snapshot), .live = TRUE
  )
}

#' @rdname Snapshot
#' @export
snapshot_restore <- function(snapshot, model, index = length(snapshot)) {
  call_python(
    "snapshot_restore",
    self = as_snapshot(snapshot), model = as_model(model), index = as_item(index, snapshot)
  )
  invisible(model)
}

#' @rdname Snapshot
#' @export
snapshot_diff <- function(snapshot, from = 1, to = length(snapshot), buffers = FALSE) {
  changes <- call_python(
    "snapshot_diff",
    self = as_snapshot(snapshot), from_ = as_item(from, snapshot), to = as_item(to, snapshot),
    buffers = as_flag(buffers)
  )$values
  types <- stats::setNames(rep(c("character", "double"), c(2, 5)), names(changes))
  new_result(as_table(changes, types), "torchhooks_diff")
}

#' Save and load snapshots
#'
#' Each snapshot becomes one file, `module_state_<index>_<timestamp>.pt` for a state or
#' `module_<index>_<timestamp>.pt` for a whole model. A file appears whole or not at all, and never
#' replaces another. A state file opens with plain `torch.load(weights_only = TRUE)`.
#'
#' @param snapshot A [Snapshot()].
#' @param folder The folder, which is made if need be.
#' @param state If `TRUE`, save parameters and buffers; otherwise pickle whole models.
#' @param remove If `TRUE`, each snapshot leaves memory once its file is complete.
#' @param indices The positions or labels to save. By default, all.
#' @param trust Whole models are pickles, which can run any code when opened, so they load only
#'   with `TRUE`.
#' @returns `snapshot_save()` returns the files' paths, invisibly. `snapshot_load()` returns a
#'   `Snapshot` in the order they were taken, with their labels and timestamps. A damaged file is
#'   named in a warning, and the others still load.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' folder <- tempfile()
#' snapshot_save(Snapshot(best = nn$Linear(4L, 3L)), folder)
#'
#' fresh <- nn$Linear(4L, 3L)
#' snapshot_restore(snapshot_load(folder), fresh, "best")
#' unlink(folder, recursive = TRUE)
#' @export
snapshot_save <- function(snapshot, folder, state = TRUE, remove = FALSE, indices = NULL) {
  indices <- if (is.character(indices)) as_strings(indices) else as_indices(indices)
  files <- call_python(
    "snapshot_save",
    snapshot = as_snapshot(snapshot), folder = as_path(folder), state = as_flag(state),
    remove = as_flag(remove), indices = indices
  )
  invisible(as.character(files))
}

#' @rdname snapshot_save
#' @export
snapshot_load <- function(folder, trust = FALSE) {
  new_snapshot(call_python(
    "snapshot_load",
    folder = as_path(folder), trust = as_flag(trust), .live = TRUE
  ))
}

#' @export
`[[.torchhooks_snapshot` <- function(x, i) {
  call_python(
    "method",
    obj = as_snapshot(x), name = "__getitem__", args = list(as_item(i, x)), .live = TRUE
  )
}

#' @export
`[.torchhooks_snapshot` <- function(x, i) {
  positions <- stats::setNames(seq_along(x), as.data.frame(x)$label)[i]
  check_that(!anyNA(positions), "positions or labels in the snapshot", i, "i", environment())
  new_snapshot(call_python(
    "method",
    obj = x, name = "select", args = list(as.list(unname(positions) - 1L)), .live = TRUE
  ))
}

#' @export
as.list.torchhooks_snapshot <- function(x, ...) {
  labels <- as.data.frame(x)$label
  items <- lapply(seq_along(x), function(i) x[[i]])
  stats::setNames(items, if (!all(is.na(labels))) replace(labels, is.na(labels), ""))
}

#' @export
as.data.frame.torchhooks_snapshot <- function(x, row.names = NULL, optional = FALSE, ...) {
  types <- c(label = "character", timestamp = "double", type = "character", params = "double")
  rows <- as_table(call_python("method", obj = x, name = "rows")$values, types)
  rows$timestamp <- .POSIXct(rows$timestamp)
  data.frame(index = seq_len(nrow(rows)), rows)
}

#' @export
format.torchhooks_snapshot <- function(x, ...) {
  rows <- as.data.frame(x)
  label <- ifelse(is.na(rows$label), "", rows$label)
  details <- paste0(
    format(rows$timestamp), "  ", rows$type, ", ", count_text(rows$params), " parameters  ", label
  )
  heading <- paste0("<Snapshot> ", nrow(rows), " model", if (nrow(rows) != 1) "s")
  trimws(c(heading, listing_lines(rows$index, details)), "right")
}
