# Other builds of the C++ kernel, each under build/. docs/contributing.md says what they need.
CPU_SOURCES := vitops/kernels/cpu/csrc
CPU_LIBRARY := vitops/kernels/cpu/libvitops_cpu.so
CPU_INPUTS := setup.py make/cpu.mk $(wildcard $(CPU_SOURCES)/*)
CPU_BUILD = $(PYTHON) setup.py --quiet build_ext --build-lib $(@:/$(CPU_LIBRARY)=) --build-temp $(@D)/objects && test -f $@
# Options for pytest, such as -k.
CPU_TEST_OPTIONS ?=
CPU_TESTS = $(PYTHON) -m pytest -q $(CPU_TEST_OPTIONS) $(patsubst %,tests/cpu/test_cpu_%.py,conformance guards linear properties steps)
SANITIZE := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
ARM_CXX ?= aarch64-linux-gnu-g++

.PHONY: test-cpu-sanitizers test-cpu-avx512 test-cpu-arm

# With -O2, instrumenting the unrolled loops takes minutes.
build/sanitizers/$(CPU_LIBRARY): $(CPU_INPUTS) | $(INSTALLED)
	CXX=g++ CXXFLAGS="$(SANITIZE) -g1 -Og" LDFLAGS="$(SANITIZE)" $(CPU_BUILD)

build/avx512/$(CPU_LIBRARY): $(CPU_INPUTS) tests/cpu/emulation/immintrin.h | $(INSTALLED)
	CXX=tests/cpu/emulation/c++ $(CPU_BUILD)

build/arm/$(CPU_LIBRARY): $(CPU_INPUTS) | $(INSTALLED)
	CXX=$(ARM_CXX) $(CPU_BUILD)

build/arm/server: tests/cpu/emulation/server.cpp build/arm/$(CPU_LIBRARY)
	$(ARM_CXX) -O1 -static -I $(CPU_SOURCES) -o $@ $< $(dir build/arm/$(CPU_LIBRARY))objects/*.o

# Fresh memory is filled with NaN, so a result that depends on unwritten scratch memory shows too.
# Run the C++ kernel's tests under ASan and UBSan.
test-cpu-sanitizers: build/sanitizers/$(CPU_LIBRARY)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_fill_byte=255:max_malloc_fill_size=16777216 \
	VITOPS_TEST_LIBRARY=$< VITOPS_TEST_EXAMPLES=$(EXAMPLES) \
	$(CPU_TESTS) tests/cpu/test_cpu_bitwise.py --capture=sys

# Run the AVX-512 builds on AVX2, with their intrinsics emulated.
test-cpu-avx512: build/avx512/$(CPU_LIBRARY)
	VITOPS_TEST_LIBRARY=$< VITOPS_TEST_ISAS="avx512 avx512_bf16" $(CPU_TESTS) tests/cpu/test_cpu_bitwise.py

# Run the Arm build under QEMU.
test-cpu-arm: build/arm/server
	VITOPS_TEST_SERVER="qemu-aarch64 $<" VITOPS_TEST_ISAS=portable $(CPU_TESTS) --deselect tests/cpu/test_cpu_conformance.py::test_large_case
