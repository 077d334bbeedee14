# Runs the vignettes here, so that building the package needs neither Python nor a network.
setwd("vignettes")
chosen <- paste(commandArgs(TRUE), collapse = "|")
options(width = 90)
for (source in list.files("../tools/vignettes", chosen, full.names = TRUE)) {
  unlink(Sys.glob(paste0("figures/", tools::file_path_sans_ext(basename(source)), "-*")))
  knitr::opts_knit$set(base.dir = getwd()) # for the figures of one that runs in another folder
  knitr::opts_chunk$set(
    collapse = TRUE, comment = "#>", error = FALSE, fig.width = 7, fig.height = 4.5, dpi = 90,
    fig.path = paste0("figures/", tools::file_path_sans_ext(basename(source)), "-")
  )
  knitr::knit(source, basename(source), quiet = TRUE, envir = new.env())
}
invisible(file.copy("figures/torchhooks-maps-1.png", "../man/figures/maps.png", overwrite = TRUE))

jobs <- paste0("figures/", c("gradients-cam", "gradients-words", "comparing-cka", "circuits-heads"))
grDevices::png("../man/figures/jobs.png", 1200, 760)
graphics::par(mfrow = c(2, 2), mar = rep(0.5, 4), xaxs = "i", yaxs = "i")
for (job in jobs) plot(grDevices::as.raster(png::readPNG(paste0(job, "-1.png"))))
invisible(grDevices::dev.off())
