#' Everything that a report says about a model
#'
#' Runs the analyses that fit the model and its input, and returns their results, for a document of
#' your own. [model_report()] lays them out as a page. The model is left as it was.
#'
#' @inheritParams model_report
#' @returns A list that survives [saveRDS()]. Parts that do not fit the model are left out.
#'
#'   | Part | Holds |
#'   |---|---|
#'   | `provenance` | The checkpoint, its revision, a hash of the weights, precision and edits |
#'   | `versions` | Of R, Python and the packages in use |
#'   | `input`, `steps` | [model_input()] of the first four rows, and how they were prepared |
#'   | `columns` | For a table, those rows |
#'   | `predictions` | Their three highest scores, or a language model's five likeliest tokens |
#'   | `graph`, `costs` | [model_graph()], and [layer_info()] for one row |
#'   | `table` | That table, folded to at most 40 rows |
#'   | `health`, `findings` | [hook_stats()] over all of `x`, and its `summary()` |
#'   | `values` | [activations()] of the first rows |
#'   | `class_maps` | For a convolutional classifier, [grad_cam()] at its last feature maps |
#'   | `attention` | For a transformer, [attention_maps()] of its last block |
#'   | `surprisal`, `lens` | For a language model, [surprisal()] and [logit_lens()] |
#'   | `attribution` | For a table or a text classifier, [attribution()] |
#'   | `similarity` | With 10 rows or more, [compare_layers()] on up to 100 |
#'   | `notes` | Warnings, and why an analysis could not be made |
#'
#'   In a knitted document, the tables print with their cells as plain text. [autoplot()] draws one
#'   `part`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' nn <- reticulate::import("torch.nn")
#' model <- nn$Sequential(nn$Linear(4L, 8L), nn$Tanh(), nn$Linear(8L, 3L))
#' overview <- model_overview(model, iris[1:4])
#' overview$provenance
#' autoplot(overview, "similarity")
#' @export
model_overview <- function(model, x, layers = NULL) {
  check_alive(list(as_model(model), as_input(x, model), as_strings(layers)))
  log <- rlang::env(notes = character())
  parts <- withCallingHandlers(
    overview_parts(model, x, layers, log),
    torchhooks_warning = function(warning) {
      if (!inherits(warning, "torchhooks_python_warning")) add_note(log, conditionMessage(warning))
      invokeRestart("muffleWarning")
    }
  )
  notes <- if (length(log$notes) > 0) text_table(Note = log$notes)
  parts <- c(parts, list(notes = notes, versions = software_versions()))
  new_result(Filter(Negate(is.null), parts), c("torchhooks_overview", "list"))
}

add_note <- function(log, text) log$notes <- union(log$notes, cli::ansi_strip(text))

# One analysis that a model refuses should not cost the whole report. Without `what`, a refusal
# only shows that it does not apply.
unless_refused <- function(result, log = NULL, what = NULL) {
  tryCatch(result, torchhooks_error = function(error) {
    if (!is.null(what)) add_note(log, paste0("No ", what, ": ", rlang::cnd_message(error)))
    NULL
  })
}

overview_parts <- function(model, x, layers, log) {
  rows <- example_rows(model, x)
  costs <- rlang::inject(layer_info(model, !!!rows$arguments))
  blocks <- unless_refused(transformer_parts(model, rows$first(1)))
  outputs <- blocks$layer[blocks$part == "block_output"]
  layers <- layers %||% if (length(outputs) > 1) outputs
  stats <- hook_stats(model, layers, training_only = FALSE)
  with_hooks(stats, run_batches(Runner(model), x))
  input <- unless_refused(model_input(model, rows$first(4)), log, "picture of the input")
  values <- unless_refused(first_values(model, rows$first(4), layers), log, "plot of values")
  provenance <- call_python("provenance", model = model)
  c(
    list(
      provenance = text_table(Item = names(provenance), Value = unlist(provenance)),
      input = input, steps = text_table(Preparation = rows$steps), columns = rows$columns,
      graph = unless_refused(model_graph(model, rows$first(1)), log, "graph"),
      costs = costs, table = folded_table(costs), health = health_table(as.data.frame(stats)),
      findings = summary(stats), values = values
    ),
    fitting_analyses(model, rows, blocks, input, values, log),
    list(similarity = unless_refused(layer_similarity(model, rows, values), log, "similarity"))
  )
}

# What `x` is, and `first(n)`, which gives its first rows in a form that keeps their names.
example_rows <- function(model, x) {
  peek <- function(rows) {
    call_python("first_rows", model = model, x = as_input(x, model), rows = rows, .live = TRUE)
  }
  found <- peek(1L)
  kind <- if (is.data.frame(x) || (is.matrix(x) && found$kind == "arrays")) "table" else found$kind
  listed <- x
  if (is_strings(x) && !inherits(x, "torchhooks_input") && kind %in% c("images", "sounds")) {
    listed <- if (kind == "images") as_images(x) else as_sounds(x)
    is_path <- names(listed) == unclass(listed)
    names(listed)[is_path] <- basename(names(listed)[is_path])
  }
  first <- function(n) {
    if (inherits(listed, "torchhooks_input")) {
      listed[seq_len(min(n, length(listed)))]
    } else if (is.atomic(x) || is.data.frame(x)) {
      utils::head(x, n)
    } else {
      peek(as.integer(n))$input
    }
  }
  list(
    kind = kind, size = found$size, steps = as.character(found$steps), arguments = found$input,
    first = first, columns = if (kind == "table") column_table(first(4))
  )
}

# Extraction knows the tokens; hooks also take layers whose values have no rows.
first_values <- function(model, x, layers) {
  tryCatch(extract_activations(model, x, layers), torchhooks_capture_error = function(error) {
    hooks <- local_hooks(hook_outputs(model, layers = layers))
    run_model(model, x)
    activations(hooks)
  })
}

#' @export
`$.torchhooks_overview` <- function(x, name) x[[name]]

#' @export
print.torchhooks_overview <- function(x, ...) {
  writeLines(c(
    "<Model overview>", listing_lines(x$provenance$Item, x$provenance$Value),
    strwrap(paste0("Parts: ", toString(names(x))), getOption("width"), exdent = 2)
  ))
  invisible(x)
}

#' @rdname model_overview
#' @param object The overview.
#' @param part The name of the part to draw.
#' @param ... For that part's [autoplot()].
#' @exportS3Method ggplot2::autoplot
autoplot.torchhooks_overview <- function(object, part = "graph", ...) {
  is_table <- vapply(object, inherits, TRUE, c("torchhooks_text_table", "torchhooks_findings"))
  drawn <- names(object)[!is_table]
  check_that(as_string(part) %in% drawn, paste("one of", toString(drawn)), part, "part", NULL)
  ggplot2::autoplot(object[[part]], ...)
}
