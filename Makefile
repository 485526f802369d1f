# `make demo` and `make test` each do all set-up: a virtual environment, the packages and the C++ kernel.
VENV ?= .venv
# What a new environment is made from, and requirements to hold it to, such as 'torch==2.9.*'.
BASE_PYTHON ?= python3
PINS ?=
PYTHON := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed
KERNEL_SOURCES := $(shell find vitops -name '*.cpp' -o -name '*.h')
EVERY_ENCODER := compile_tests/test_every_encoder.py
WORKERS ?= 2
# For each property-based test, in its long form.
EXAMPLES ?= 500
# pip compiles no bytecode, since most of it is never imported. Without any, each process would take seconds to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-families test-encoders test-trained test-properties test-package test-docs

demo: $(INSTALLED)
	$(PYTHON) -m vitops demo

test: lint
	$(PYTHON) -m pytest -q -n $(WORKERS) --dist worksteal -m "not slow"

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

# Every family under Inductor, `vitops.compile`, `vitops.export` and AOTInductor, and training under Inductor.
test-families: $(INSTALLED)
	$(PYTHON) -m pytest -q -n $(WORKERS) --dist worksteal -m slow compile_tests tests/interface tests/devices tests/split \
		tests/distributed tests/check tests/flash/test_compat*.py --ignore $(EVERY_ENCODER)

test-encoders: $(INSTALLED)
	$(PYTHON) -m pytest -q -s $(EVERY_ENCODER)

# Downloads granite-docling, DINOv2-small, two ViTs and MiniLM, about 1.1 GB.
test-trained: $(INSTALLED) peers
	$(WITH_PEERS) -m pytest -q -m slow tests/trained

test-properties: $(INSTALLED) flash-layers
	VITOPS_TEST_EXAMPLES=$(EXAMPLES) $(PYTHON) -m pytest -q -n $(WORKERS) --dist worksteal \
		tests/test_properties.py tests/cpu/test_cpu_properties.py tests/ops/test_conformance.py \
		compile_tests/test_differential.py

# Real installs of the wheel and of the last commit, in a temporary environment of about 7 GB.
test-package: $(INSTALLED)
	$(PYTHON) -m pytest -q tests/packaging

test-docs: $(INSTALLED)
	$(PYTHON) -m pytest -q -rs tests/test_docs.py

$(INSTALLED): pyproject.toml setup.py $(KERNEL_SOURCES)
	$(BASE_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install --no-compile --editable '.[test]' $(PINS:%='%')
	touch $@

include $(wildcard make/*.mk)
