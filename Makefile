RUN := tools/with-env
PYTHON := $(RUN) env PYTHONPATH=inst/python

.PHONY: demo test test-quick test-python test-r test-device environment install lint check \
	check-managed check-windows check-oldest bench sweep docs vignettes site

demo: install
	$(RUN) Rscript tools/demo.R

# The two languages' tests run side by side, each process on one thread.
BOTH := OMP_NUM_THREADS=1 $(MAKE) --jobs 2 --keep-going test-python test-r
QUICK := addresses axes convert dry_runs edits extract facts gradients graph hooks interface \
	joining layers lifetime operations padding recorder runner snapshot state stats structure

test: environment
	+$(BOTH)

test-quick: environment
	+$(BOTH) FILES="$(QUICK:%=tests/python/test_%.py)" FILTER='^(convert|hooks|interface)'

# pytest recompiles every package that brings a plugin, unless the plugins are named by module.
PLUGINS := --disable-plugin-autoload -p xdist.plugin -p _hypothesis_pytestplugin \
	-p huggingface_hub._pytest_plugin

test-python:
	$(RUN) env -u PYTHONDONTWRITEBYTECODE pytest $(PLUGINS) --numprocesses 2 --dist loadfile $(FILES)

test-r: install
	$(RUN) env NOT_CRAN=true FILTER='$(FILTER)' Rscript tools/test.R

# On a stand-in, or on the device that TORCHHOOKS_DEVICE names.
test-device: install
	$(RUN) env OMP_NUM_THREADS=1 pytest $(PLUGINS) --numprocesses 2 tests/devices
	$(RUN) Rscript -e 'testthat::test_dir("tests/devices", reporter = "check")'

environment:
	@$(RUN) mkdir -p .dev

# Into .dev/library, which only the targets here use.
install: environment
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

ON_WINDOWS := hooks lifetime edits recorder extract store snapshot pickles state paths limits \
	pictures sounds texts images_and_text pipeline rows

check-windows:
	tools/check-windows $(or $(FILES),$(ON_WINDOWS:%=tests/python/test_%.py))

# minicons asks for a newer NumPy than the oldest pyarrow takes, but works without it.
check-oldest: export ENVIRONMENT := tools/environment-oldest.yml
check-oldest:
	$(RUN) pip install --quiet --no-deps minicons==0.3.39
	CI=true OMP_NUM_THREADS=1 $(MAKE) test-python PLUGINS=

bench: install
	$(RUN) env PYTHONPATH=inst/python:bench python bench/run.py $(ONLY)

sweep:
	$(RUN) env PYTHONPATH=inst/python:tests/python python tools/sweep.py $(ONLY)

docs:
	$(RUN) Rscript -e 'roxygen2::roxygenise()'

vignettes: install
	$(RUN) Rscript tools/vignettes.R $(ONLY)

site: install
	$(RUN) Rscript tools/site.R
