#' What a model would be given
#'
#' Prepares `x` as every function that runs the model does, and returns the result. Printing it
#' lists the steps. `autoplot()` shows the part of each picture that is kept beside what the model
#' gets, each sound's wave, or each text's tokens.
#'
#' @inheritParams run_model
#' @returns A list of arrays, named by the model's arguments, as for one batch. Rows of unequal
#'   size, which would run in separate batches, are filled out with `NA`. If all rows have the same
#'   size, the result can itself be given as `x`.
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' model <- load_model("timm/resnet18.a1_in1k")
#' given <- model_input(model, as_images(volcano / 200))
#' given
#' autoplot(given)
#' @export
model_input <- function(model, x, max_bytes = NULL) {
  found <- call_python(
    "model_input",
    model = as_model(model), x = as_input(x, model), max_bytes = as_bytes(max_bytes),
    row_names = input_row_names(x)
  )
  tokens <- found$token_columns
  new_result(
    named_values(found), "torchhooks_model_input",
    steps = found$steps, previews = as.list(found$previews), row_names = found$row_names,
    token_table = if (!is.null(tokens)) as_token_table(tokens, found$row_names)
  )
}

#' @export
print.torchhooks_model_input <- function(x, ...) {
  steps <- attr(x, "steps")
  about <- function(value) {
    if (!is.array(value)) {
      return(if (is.list(value)) "a list" else describe(value))
    }
    ends <- if (is.double(value)) vapply(range(value, na.rm = TRUE), format, "", digits = 3)
    toString(c(shapes_text(dim(value)), if (!is.null(ends)) paste(unique(ends), collapse = " to ")))
  }
  writeLines(c(
    "<Model input>",
    strwrap(paste0(seq_along(steps), ". ", steps), getOption("width"), exdent = 3),
    paste0("$", format(names(x)), "  ", vapply(unclass(x), about, character(1)))
  ))
  invisible(x)
}
