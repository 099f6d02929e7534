name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    env:
      # A runner's virtual GPU is no Mac's.
      CMAKE_ARGS: -DGGML_METAL=off
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - if: runner.os != 'Windows'
        run: make test test-c
      - if: runner.os == 'Windows'
        run: python tools\dev\bootstrap.py --dev
      - if: runner.os == 'Windows'
        run: .venv\Scripts\python -m pytest -n 2 --dist loadfile
