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

.PHONY: test-vllm bench-vllm
# Test the plugin in the real vLLM, on the CPU.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_PYTHON) -m pytest -q tests/vllm_plugin

# Time vLLM's Qwen2.5-VL tower with the plugin off and on.
bench-vllm: $(VLLM_VENV)/.installed
	$(VLLM_PYTHON) -m tools.vllm_bench $(VLLM_OPTIONS)
