# The flash adapters are tested against the Python layers of the real packages, with no CUDA build.
FLASH_LAYERS := build/flash-layers/installed
FLASH_4 := build/flash-4/installed
FLASH_4_RELEASE := flash-attn-4==4.0.0b43

# The source release of flash-attn holds the layers of versions 2 and 3. Version 4 shares 2's package name.
$(FLASH_LAYERS): make/flash.mk | $(INSTALLED)
	rm -rf $(@D)
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(PYTHON) -m pip install --quiet \
		--no-deps --no-compile --no-cache-dir --no-build-isolation --target $(@D)/2 flash-attn==2.8.3
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D)/4 $(FLASH_4_RELEASE)
	touch $@

# Named one by one, so that pip does not fetch a second torch.
$(FLASH_4): make/flash.mk | $(INSTALLED)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-compile --target $(@D) nvidia-cutlass-dsl==4.9.0 'apache-tvm-ffi<0.2'
	$(PYTHON) -m pip install --quiet --no-compile --no-deps --target $(@D) $(FLASH_4_RELEASE) quack-kernels
	touch $@

.PHONY: flash-layers test-flash-4
flash-layers: $(FLASH_LAYERS)
test: $(FLASH_LAYERS)

# Run the adapter through flash-attn 4's own code and compiler, on fake GPU tensors.
test-flash-4: $(FLASH_4)
	$(PYTHON) -m pytest -m slow tests/flash/test_version_4_compiles.py
