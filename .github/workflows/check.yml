name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4

      - uses: r-lib/actions/setup-pandoc@v2
      - uses: r-lib/actions/setup-r@v2
        with:
          use-public-rspm: true
      - uses: r-lib/actions/setup-r-dependencies@v2
        with:
          extra-packages: any::rcmdcheck

      # As on CRAN, this starts no Python.
      - uses: r-lib/actions/check-r-package@v2

      - uses: actions/setup-python@v5
        id: python
        with:
          python-version: "3.12"
      - name: Install the Python packages
        run: >-
          python -m pip install ".[all]" "torch==2.13.*" "transformers==5.27.*" "fastai<2.9"
          captum hypothesis pytest pytest-xdist scikit-image

      # An empty RUN uses this machine's R and Python, instead of the development environment.
      - name: Run the quick tests
        run: make test-quick RUN=
        env:
          RETICULATE_PYTHON: ${{ steps.python.outputs.python-path }}
          TORCHHOOKS_USE_PYTHON: "true"
