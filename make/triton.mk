.PHONY: test-triton sweep-tiles

test-triton: $(INSTALLED) ## Run the Triton cases in every dtype, and compile every row of the tile table
	$(PYTHON) -m pytest tests/triton_backend

sweep-tiles: $(INSTALLED) ## Tune a row of the Triton tile table on this GPU; SWEEP="--head-size 128" passes options
	$(PYTHON) -m tools.sweep_tiles $(SWEEP)
