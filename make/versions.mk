# `make test` on other releases of torch, each in an environment of its own, of about 7 GB.
TORCH_RELEASES ?= 2.9 2.11 newest
# The older ones also get the oldest transformers, and a torchao that can be imported beside them.
pins = $(if $(filter newest,$1),--upgrade torch transformers,torch==$1.* transformers==5.17.* torchao==0.16.*)

.PHONY: test-versions

# One after another, since each rebuilds the C++ kernel in the checkout.
test-versions:
	for release in $(TORCH_RELEASES); do $(MAKE) test-torch-$$release || exit; done

# pip runs every time, so that the newest stays the newest.
test-torch-%:
	rm -f .venv-torch-$*/.installed
	$(MAKE) test VENV=.venv-torch-$* PINS='$(call pins,$*)'
