RUN := tools/with-env
PYTHON := $(RUN) env PYTHONPATH=inst/python

.PHONY: demo test test-quick test-python test-r install lint check check-managed bench sweep docs vignettes site

demo: install
	$(RUN) Rscript tools/demo.R

# The two languages' tests run side by side, each process on one thread.
BOTH := OMP_NUM_THREADS=1 $(MAKE) --jobs 2 --keep-going --assume-old install test-python test-r
QUICK := addresses axes convert dry_runs edits extract facts gradients graph hooks interface \
	joining layers lifetime operations padding recorder runner snapshot state stats structure

test: install
	+$(BOTH)

test-quick: install
	+$(BOTH) FILES="$(QUICK:%=tests/python/test_%.py)" FILTER='^(convert|hooks|interface)'

test-python:
	$(RUN) pytest --numprocesses 2 --dist loadfile $(FILES)

test-r: install
	$(RUN) env NOT_CRAN=true Rscript tools/test.R $(if $(FILTER),'$(FILTER)')

# Into .dev/library, which only the targets here use.
install:
	@$(RUN) true
	@$(RUN) R CMD INSTALL --no-test-load . > .dev/install.log 2>&1 || { cat .dev/install.log; exit 1; }

lint: install
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(PYTHON) lint-imports
	$(RUN) Rscript tools/lint.R

check:
	$(RUN) tools/check-package

check-managed: install
	$(RUN) env RETICULATE_PYTHON=managed Rscript tools/managed.R

bench: install
	$(RUN) env PYTHONPATH=inst/python:bench python bench/run.py $(ONLY)

sweep:
	$(RUN) env PYTHONPATH=inst/python:tests/python python tools/sweep.py $(ONLY)

docs:
	$(RUN) Rscript -e 'roxygen2::roxygenise()'

vignettes: install
	$(RUN) Rscript tools/vignettes.R $(ONLY)

site: install
	$(RUN) Rscript -e 'pkgdown::build_site(install = FALSE, preview = FALSE)'
