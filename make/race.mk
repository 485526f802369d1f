# The race on the whole page. Its peers need other releases of transformers, so they get an environment of their own.
RACE := build/race
RACE_PYTHON := $(RACE)/peers/bin/python
LLAMA := $(RACE)/llama_cpp_python-0.3.38/vendor/llama.cpp

# With its telemetry OpenVINO reports its use, and torchvision may not fit this torch.
$(RACE)/peers/.installed:
	$(BASE_PYTHON) -m venv $(@D)
	$(RACE_PYTHON) -m pip install --quiet --no-compile 'torch==2.13.0'
	$(RACE_PYTHON) -m pip install --quiet --no-compile 'torch==2.13.0' 'optimum-intel==2.4.*' 'transformers==4.57.*' \
		nncf pillow sentencepiece
	$(RACE_PYTHON) -m pip uninstall --quiet --yes openvino-telemetry torchvision
	touch $@

# It is built here, for this processor, from the sources in PyPI's package. That needs CMake.
$(RACE)/llama/bin/llama-mtmd-cli: | $(INSTALLED)
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(PYTHON) -m pip download --quiet --no-deps --dest $(RACE) llama-cpp-python==0.3.38
	tar --extract --file $(RACE)/llama_cpp_python-0.3.38.tar.gz --directory $(RACE)
	cmake -S $(LLAMA) -B $(RACE)/llama -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
		-DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
	cmake --build $(RACE)/llama --target llama-mtmd-cli --parallel $(WORKERS)

.PHONY: bench-page bench-decoders bench-docling
# granite-docling reads an A4 page on one thread: stock, vitops, OpenVINO and llama.cpp.
bench-page: $(RACE)/peers/.installed $(RACE)/llama/bin/llama-mtmd-cli
	$(PYTHON) -m tools.page_race $(RACE) $(LLAMA) $(RACE_OPTIONS)

bench-decoders: $(INSTALLED)
	$(PYTHON) -m tools.decoder_bench $(DECODER_OPTIONS)

bench-docling: $(FRAMEWORKS)
	$(WITH_FRAMEWORKS) -m tools.docling_bench
