name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.9", python: "3.10" }
          - { torch: newest, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: make test
        run: make test-torch-${{ matrix.torch }}
        env:
          # The environment takes about 7 GB, and pip's cache would add 3 more to a small disk.
          PIP_NO_CACHE_DIR: "1"
