# `make test` on other releases of torch, each in an environment of its own, of about 7 GB.
TORCH_RELEASES ?= 2.9 2.11 newest
# The older ones also get the oldest transformers. A new environment with no pins gets the newest of everything.
pins = $(if $(filter newest,$1),,torch==$1.* transformers==5.17.*)

.PHONY: test-versions
.NOTPARALLEL:

test-versions: $(TORCH_RELEASES:%=test-torch-%)

test-torch-%:
	$(MAKE) test VENV=.venv-torch-$* PINS='$(call pins,$*)'
