# Builds the site, and adds what the README links to but pkgdown leaves out.
pkgdown::build_site(install = FALSE, preview = FALSE)

dir.create("site/docs", showWarnings = FALSE)
for (source in list.files("docs", "[.]md$", full.names = TRUE)) {
  html <- system2("pandoc", c("--from=gfm", "--wrap=none", source), stdout = TRUE)
  body <- gsub('(href="[a-z]+)[.]md', "\\1.html", paste(html[-1], collapse = "\n"))
  body <- gsub("<table>", '<table class="table">', body, fixed = TRUE)
  page <- list(pagetitle = sub("^# ", "", readLines(source, 1)), body = body)
  pkgdown::render_page(".", "title-body", page, sub("md$", "html", source), depth = 1)
}

home <- readLines("site/index.html")
writeLines(gsub('"vignettes/([a-z-]+)[.]Rmd"', '"articles/\\1.html"', home), "site/index.html")
