# vLLM pins its own torch and takes about 10 GB, so it gets an environment of its own.
VLLM_RELEASE ?= 0.33.0
VLLM_VENV ?= .venv-vllm-$(VLLM_RELEASE)
VLLM_PYTHON := $(VLLM_VENV)/bin/python

$(VLLM_VENV)/.vllm:
	$(BASE_PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_PYTHON) -m pip install --quiet --no-compile vllm==$(VLLM_RELEASE) pytest
	touch $@

$(VLLM_VENV)/.installed: $(VLLM_VENV)/.vllm pyproject.toml setup.py $(KERNEL_SOURCES)
	$(VLLM_PYTHON) -m pip install --quiet --editable .
	touch $@

.PHONY: test-vllm test-vllm-engine bench-vllm
# Test the plugin in vLLM's towers, on the CPU.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_PYTHON) -m pytest -q tests/vllm_plugin --ignore tests/vllm_plugin/test_engine.py

# PyPI's vLLM cannot serve on a CPU. These two take the Python of any environment with one that can, vitops and pytest.
ENGINE_PYTHON ?= $(error set ENGINE_PYTHON to the Python of an environment whose vLLM serves on a CPU)
test-vllm-engine:
	$(ENGINE_PYTHON) -m pytest -q tests/vllm_plugin/test_engine.py

bench-vllm:
	$(ENGINE_PYTHON) -m tools.vllm_bench $(VLLM_OPTIONS)
