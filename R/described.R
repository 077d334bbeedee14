#' Pictures, texts and sounds as input
#'
#' These say what an input is, and how to prepare it. Their result can be the `x` of any function.
#' Settings that you leave `NULL` are the model's own, and [model_input()] shows their effect. A
#' model from [load_model()] also takes paths, a folder or sentences as they are. For a table of
#' words there is [as_words()], and for conversations [as_chat()].
#'
#' @section Folders and names:
#' A folder is read with its subfolders, in the order of the names' bytes, so `10.png` comes before
#' `9.png`. Files are chosen by their extension, and hidden ones are skipped. Rows are named by
#' their paths within the folder. Paths that you give directly keep their names, and an unnamed path
#' is its own row name.
#'
#' @section Pictures:
#' Pictures are turned upright, reduced to 8 bits, and put on white where transparent. Pixels are
#' from 0 to 1, as `png::readPNG()` and `jpeg::readJPEG()` give them, or whole numbers from 0 to
#' 255. Give one picture (`[height, width]` or `[height, width, channel]`), a list of those, or an
#' array with the rows first. They are then prepared exactly as their file would be.
#'
#' A model that has no configuration, such as your own or one from torchvision, gets the whole
#' picture at its own size and from 0 to 1, unless you say otherwise. Most of torchvision's
#' classifiers want `size = 224, crop = 0.875, mean = c(0.485, 0.456, 0.406)` and
#' `sd = c(0.229, 0.224, 0.225)`. Its detectors need no settings. A Learner uses its own transforms
#' if you give no settings.
#'
#' Pictures that end up unequal in size are never padded: they run in separate batches, and their
#' feature maps are filled out with `NA` when joined.
#'
#' @section Sounds:
#' WAV, FLAC, OGG and MP3 files are mixed to one channel and resampled. A sound's frames are its
#' `token` axis, so `pool = "token_mean"` averages over time. Whisper is always given 30 seconds;
#' the frames after a sound's end count as padding, and a longer sound is cut, with a warning.
#'
#' @section Several inputs:
#' For a model such as CLIP, give a list:
#' `list(images = as_images(photos), text = as_texts(words))`. A pretrained model knows where each
#' member goes. For your own, name them as the arguments of its `forward`; arrays and options may be
#' among them. Beside the sounds or pictures of an encoder-decoder, such as Whisper or TrOCR, texts
#' go to the decoder. Members may differ in their number of rows only for [run_model()] in one
#' batch.
#'
#' @param x For `as_images()`, paths, a folder, or pixels. For `as_texts()`, a character vector, or
#'   a data frame of two columns: the texts and their pairs. For `as_sounds()`, paths, a folder, or
#'   a list with a vector or `[sample, channel]` matrix from -1 to 1 for each sound.
#' @param size The side of a square, or `c(height, width)`. For a model that keeps each picture's
#'   proportions, as DETR does, one number is the shorter side.
#' @param crop `FALSE` keeps the whole picture, squeezed to `size`. `TRUE` keeps its middle, and a
#'   number keeps a middle part that spans that share of the shorter side.
#' @param mean,sd What pixels from 0 to 1 are normalised with: one number, or one for each of red,
#'   green and blue.
#' @param pair A second text for each row, as cross-encoders and entailment models take. A single
#'   text is recycled to all rows, whether it is given as `pair` or as `x`.
#' @param decoder The text that an encoder-decoder is to produce. Position `i` of the decoder gets
#'   the tokens before the `i`th, and so predicts the `i`th token.
#' @param max_length Longer texts are cut to this many tokens, with a warning. By default it is the
#'   limit that a sentence-transformers model states, or else the model's own. Plain sentences are
#'   always cut to the model's own.
#' @param rate The sampling rate, in samples per second, of sounds given as numbers. Files state
#'   their own rate; for them `rate` is needed only if the model has no configuration, and is the
#'   rate to resample to.
#' @returns A vector or list with an element for each row. It has `length()` and `names()`, keeps
#'   its settings through `[`, `c()`, `rep()` and `lapply()`, and survives [saveRDS()].
#' @examples
#' pairs <- as_texts("Where is Oslo?", pair = c(right = "In Norway.", wrong = "At noon."))
#' pairs
#' tone <- as_sounds(list(a = sin(2 * pi * 440 * (1:8000) / 8000)), rate = 8000)
#' noise <- as_images(array(runif(2 * 30 * 40 * 3), c(2, 30, 40, 3)), crop = FALSE)
#' @examplesIf Sys.getenv("TORCHHOOKS_USE_PYTHON") == "true"
#' run_model(load_model("cross-encoder/ms-marco-MiniLM-L6-v2"), pairs)$logits
#' @export
as_images <- function(x, size = NULL, crop = NULL, mean = NULL, sd = NULL) {
  call <- environment()
  ok <- is.null(size) || (is_whole(size, 1) && length(size) <= 2)
  check_that(ok, "one or two whole numbers", size, "size", call)
  ok <- is.null(crop) || rlang::is_bool(crop) || is_share(crop, 1)
  check_that(ok, "TRUE, FALSE, or a share above 0 and up to 1", crop, "crop", call)
  ok <- is.null(mean) || is_share(mean, c(1, 3), zero = TRUE)
  check_that(ok, "one or three numbers from 0 to 1", mean, "mean", call)
  ok <- is.null(sd) || is_share(sd, c(1, 3))
  check_that(ok, "one or three numbers above 0 and up to 1", sd, "sd", call)
  settings <- Filter(Negate(is.null), list(size = size, crop = crop, mean = mean, sd = sd))
  if (inherits(x, "torchhooks_images")) {
    return(`attr<-`(x, "settings", utils::modifyList(attr(x, "settings"), settings)))
  }
  rows <- if (is_strings(x) && !inherits(x, "raster")) as_files(x, "image", call)
  rows <- rows %||% as_pictures(x, call)
  new_input(rows, "images", settings)
}

#' @rdname as_images
#' @export
as_texts <- function(x, pair = NULL, decoder = NULL, max_length = NULL) {
  call <- environment()
  if (inherits(x, "torchhooks_texts")) {
    pair <- pair %||% attr(x, "by_row")$pair
    decoder <- decoder %||% attr(x, "by_row")$decoder
    max_length <- max_length %||% attr(x, "settings")$max_length
  }
  names <- if (is.data.frame(x)) unlist(input_row_names(x))
  if (is.data.frame(x)) {
    ok <- ncol(x) == 2 && is.null(pair)
    check_that(ok, "texts, or a data frame of two columns: texts and their pairs", x, "x", call)
    pair <- x[[2]]
    x <- x[[1]]
  }
  given <- Filter(Negate(is.null), list(x = x %||% NA, pair = pair, decoder = decoder))
  texts <- Map(as_strings_named, given, names(given), list(call))
  texts <- recycled(texts, call, names)
  settings <- list(max_length = as_count(max_length, null = TRUE))
  new_input(texts$x, "texts", settings, texts[-1])
}

# Repeats the columns that serve all rows. `x` gets the names of the first that names every row.
recycled <- function(columns, call, names = NULL) {
  rows <- max(lengths(columns))
  for (arg in names(columns)) {
    own <- columns[[arg]]
    wanted <- paste("one text, or one for each of the", rows, "rows")
    check_that(length(own) %in% c(1, rows), wanted, own, arg, call)
    names <- names %||% if (length(own) == rows) names(own)
  }
  columns <- lapply(columns, function(own) rep_len(unname(own), rows))
  names(columns$x) <- names
  columns
}

#' @rdname as_images
#' @export
as_sounds <- function(x, rate = NULL) {
  call <- environment()
  rate <- as_count(rate %||% attr(x, "settings")$rate, null = TRUE)
  if (is_strings(x)) {
    return(new_input(as_files(x, "sound", call), "sounds", list(rate = rate)))
  }
  ok <- (is.list(x) && !is.data.frame(x) && length(x) > 0) || (is.numeric(x) && length(dim(x)) < 2)
  check_that(ok, "paths, a folder, or a list with the samples of each sound", x, "x", call)
  check_that(!is.null(rate), "the vectors' samples per second", rate, "rate", call)
  new_input(as_members(if (is.list(x)) x else list(x), call), "sounds", list(rate = rate))
}

is_share <- function(x, lengths, zero = FALSE) {
  is.numeric(x) && length(x) %in% lengths && isTRUE(all((x > 0 | (zero & x == 0)) & x <= 1))
}

is_strings <- function(x) {
  is.character(x) || is.factor(x) ||
    (rlang::is_bare_list(x) && length(x) > 0 && all(vapply(x, rlang::is_string, logical(1))))
}

as_strings_named <- function(x, arg, call) {
  check_that(!inherits(x, "torchhooks_words"), "whole texts", x, arg, call)
  x <- if (inherits(x, "torchhooks_input")) unclass(x) else x
  check_that(is_strings(x) && length(dim(x)) < 2, "a character vector", x, arg, call)
  names <- if (!is.null(names(x))) readable_names(names(x))
  stats::setNames(unlist(as_text(unlist(x), arg, call)), names)
}

as_files <- function(x, kind, call) {
  paths <- as_strings_named(x, "x", call)
  names(paths) <- ifelse(rlang::have_name(paths), rlang::names2(paths), paths)
  if (!any(dir.exists(paths))) {
    return(paths)
  }
  found <- call_python(
    "listed_files",
    paths = as.list(path.expand(unname(paths))), names = as.list(names(paths)), kind = kind,
    .call = call
  )
  stats::setNames(as.character(found[[1]]), as.character(found[[2]]))
}

as_pictures <- function(x, call) {
  if (is_python(x)) {
    x <- as_data(x, call)
  }
  ok <- (rlang::is_bare_list(x) && length(x) > 0) || length(dim(x)) %in% 2:4
  check_that(ok && !is.data.frame(x), "paths, a folder, or pixels", x, "x", call)
  is_one <- length(dim(x)) == 2 || (length(dim(x)) == 3 && dim(x)[[3]] <= 4)
  if (!is_one && length(dim(x)) == 3 && nrow(x) == 3) {
    message <- c(
      "`x` could be three grey pictures, or one whose channels come first.",
      i = "Give a list of pictures, or move the channels last with `aperm(x, c(2, 3, 1))`."
    )
    abort_torchhooks("input", message, call = call)
  }
  pictures <- if (is.list(x)) x else if (is_one || is.object(x)) list(x) else asplit(x, 1)
  # These pack the channels, or have the width first.
  if (any(vapply(pictures, inherits, TRUE, c("raster", "nativeRaster", "cimg", "Image")))) {
    abort_torchhooks(
      "input", "Pixels must be plain arrays of [height, width, channel], as png and jpeg give.",
      call = call
    )
  }
  as_members(stats::setNames(c(pictures), names(pictures)), call)
}

as_members <- function(x, call) {
  members <- Map(as_numbers, unclass(x), paste0("x[[", seq_along(x), "]]"), list(call))
  stats::setNames(members, if (!is.null(names(x))) readable_names(names(x)))
}

# `by_row` holds further vectors that have an element for each row.
new_input <- function(rows, kind, settings, by_row = list()) {
  new_result(
    rows, c(paste0("torchhooks_", kind), "torchhooks_input"),
    settings = Filter(Negate(is.null), settings), by_row = by_row
  )
}

input_kind <- function(x) sub("torchhooks_", "", class(x)[[1]], fixed = TRUE)

#' @export
`[.torchhooks_input` <- function(x, i) {
  places <- stats::setNames(seq_along(x), names(x))[i]
  check_that(!anyNA(places), "rows that the input has", i, "i", environment())
  by_row <- lapply(attr(x, "by_row"), `[`, places)
  new_input(unclass(x)[places], input_kind(x), attr(x, "settings"), by_row)
}

# These keep the settings and pairs too, which R's own methods would drop.
#' @export
`[[.torchhooks_input` <- function(x, i) x[i]

#' @export
as.list.torchhooks_input <- function(x, ...) {
  stats::setNames(lapply(seq_along(x), function(i) x[i]), names(x))
}

#' @export
rep.torchhooks_input <- function(x, ...) x[rep(seq_along(x), ...)]

#' @export
unique.torchhooks_input <- function(x, ...) {
  x[!duplicated(do.call(Map, c(list(list, unclass(x)), attr(x, "by_row"))))]
}

#' @export
`[<-.torchhooks_input` <- function(x, i, value) {
  places <- stats::setNames(seq_along(x), names(x))
  places[i] <- length(x) + seq_along(value)
  stats::setNames(c(x, value)[places], names(places))
}

#' @export
`[[<-.torchhooks_input` <- `[<-.torchhooks_input`

#' @export
c.torchhooks_input <- function(...) {
  inputs <- list(...)
  first <- inputs[[1]]
  manner <- function(x) list(class(x), typeof(x), attr(x, "settings"), names(attr(x, "by_row")))
  if (!all(vapply(inputs, function(x) identical(manner(x), manner(first)), logical(1)))) {
    abort_torchhooks("input", "Only inputs of one kind, with the same settings, can be joined.")
  }
  by_row <- do.call(Map, c(list(c), lapply(inputs, attr, "by_row")))
  new_input(do.call(c, lapply(inputs, unclass)), input_kind(first), attr(first, "settings"), by_row)
}

#' @export
print.torchhooks_input <- function(x, ...) {
  settings <- vapply(attr(x, "settings"), toString, character(1))
  noun <- sub(if (length(x) == 1) "s$" else "^$", "", input_kind(x))
  heading <- c(paste0("<", length(x), " ", noun, ">"), paste0(names(settings), ": ", settings))
  writeLines(paste(heading[seq_len(1 + length(settings))], collapse = "  "))
  rows <- unclass(x)[seq_along(x)]
  summary_of <- function(row) {
    if (is.data.frame(row)) paste(row$content, collapse = " / ") else shapes_text(dim(row))
  }
  shown <- if (is.list(rows)) vapply(rows, summary_of, "") else rows
  columns <- c(list(name = names(x), x = unname(shown)), attr(x, "by_row"))
  writeLines(format(tibble::as_tibble(Filter(Negate(is.null), columns)), n = 6)[-c(1, 3)])
  invisible(x)
}

described_for_python <- function(x, call) {
  if (input_kind(x) == "rows") {
    return(rows_for_python(x, call))
  }
  rows <- unname(unclass(x)[seq_along(x)])
  rows <- switch(input_kind(x),
    words = words_for_python(rows),
    chats = chats_for_python(rows),
    as.list(if (is.character(x) && input_kind(x) != "texts") path.expand(rows) else rows)
  )
  call_python(
    "described_input",
    kind = input_kind(x), x = rows, names = if (!is.null(names(x))) as.list(names(x)),
    !!!attr(x, "settings"), !!!lapply(attr(x, "by_row"), as.list),
    .live = TRUE, .call = call
  )
}
