.PHONY: test-triton bench-host

# Run the Triton cases in every dtype, and compile every row of the tile table.
test-triton: $(INSTALLED)
	$(PYTHON) -m pytest tests/triton_backend

# What a call costs the host, with a stand-in for the GPU's driver.
bench-host: $(INSTALLED)
	$(PYTHON) -m tools.host_time
