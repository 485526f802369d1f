.PHONY: test-triton sweep-tiles

# Run the Triton cases in every dtype, and compile every row of the tile table.
test-triton: $(INSTALLED)
	$(PYTHON) -m pytest tests/triton_backend

# Tune a row of the Triton tile table on this GPU; SWEEP="--head-size 128" passes options.
sweep-tiles: $(INSTALLED)
	$(PYTHON) -m tools.sweep_tiles $(SWEEP)
