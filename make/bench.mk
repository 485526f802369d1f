# The optional CPU peers and matplotlib live in a folder of their own. zentorch must match torch's minor version.
PEERS := build/peers/installed
WITH_PEERS = PYTHONPATH=$(dir $(PEERS)) $(PYTHON)
BENCH = $(WITH_PEERS) -m vitops bench
TOWER_OPTIONS ?= --depth 8 --patches 2300 --runs 7
# What the names of the saved runs start with.
RUN ?= cpu

$(PEERS): make/bench.mk | $(INSTALLED)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-compile --target $(@D) matplotlib deprecated pydot tabulate
	$(PYTHON) -m pip install --quiet --no-compile --no-deps --target $(@D) openvino nncf scikit-learn joblib \
		threadpoolctl narwhals \
		"zentorch==$$($(PYTHON) -c 'import torch; print(*torch.__version__.split(".")[:2], sep=".")').*"
	touch $@

.PHONY: peers bench-cpu bench-tower bench-encoders bench-onnx bench-avx2 bench-int8 int8-error performance-page
.PHONY: bench-handwritten bench-sam bench-scores bench-split bench-first-call test-peers test-onnx
peers: $(PEERS)

# Time the kernels beside their peers on one core, into docs/results.
bench-cpu: $(PEERS)
	$(BENCH) --device cpu --json docs/results/$(RUN).json

# Time the whole tower beside OpenVINO and ONNX Runtime, on one core and on two, into docs/results.
TOWER = $(BENCH) --device cpu --work tower --workload page $(TOWER_OPTIONS)
bench-tower: $(PEERS)
	$(TOWER) --dtype bfloat16 --json docs/results/$(RUN)-tower.json
	$(TOWER) --dtype float32 --json docs/results/$(RUN)-tower-float32.json
	$(TOWER) --dtype bfloat16 --threads 2 --peer openvino --json docs/results/$(RUN)-tower-2-threads.json
	$(BENCH) --device cpu --work tower-training --dtype float32 $(TOWER_OPTIONS) --json docs/results/$(RUN)-training.json

bench-encoders: $(INSTALLED)
	$(PYTHON) -m tools.encoder_bench

bench-handwritten: $(INSTALLED)
	$(PYTHON) -m tools.handwritten_bench

# These two download a trained model.
bench-int8: $(PEERS)
	$(WITH_PEERS) -m tools.int8_bench --dtype bfloat16 --dtype float32 --json docs/results/$(RUN)-trained.json

int8-error: $(PEERS)
	$(PYTHON) -m tools.int8_error
	$(WITH_PEERS) -m tools.int8_text

bench-onnx: $(PEERS)
	$(WITH_PEERS) -m tools.onnx_bench

# SAM-base's encoder beside stock and OpenVINO, with its peak memory. It needs about 14 GB.
bench-sam: $(PEERS)
	$(WITH_PEERS) -m tools.sam_bench $(SAM_OPTIONS)

bench-scores: $(INSTALLED)
	$(PYTHON) -m tools.scores_bench

bench-split: $(INSTALLED)
	$(PYTHON) -m tools.split_bench $(SPLIT_OPTIONS)

bench-first-call: $(INSTALLED)
	$(PYTHON) -m tools.cold_start

# Time float32 with vitops, PyTorch and OpenVINO all capped at AVX2, into docs/results.
AT_AVX2 := VITOPS_CPU_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2
bench-avx2: $(PEERS)
	$(AT_AVX2) $(BENCH) --device cpu --workload mixed --dtype float32 --peer sdpa-loop --json docs/results/$(RUN)-avx2.json
	$(AT_AVX2) $(WITH_PEERS) -m tools.int8_bench --dtype float32 --peer openvino --json docs/results/$(RUN)-avx2-trained.json

# Redraw the tables and the chart of docs/performance.md from docs/results.
performance-page: $(PEERS)
	$(WITH_PEERS) -m tools.performance_page

# Every family that exports, in ONNX Runtime and OpenVINO, and every conformance case.
test-onnx: $(PEERS)
	$(WITH_PEERS) -m pytest -q -n $(WORKERS) --dist worksteal tests/onnx_export

# Check the results of every optional peer in each of its settings.
test-peers: $(PEERS)
	$(WITH_PEERS) -m pytest -m slow tests/bench
