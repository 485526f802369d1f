# docling and sentence-transformers go into an environment that sees the main one, so that no second torch is fetched.
FRAMEWORKS := build/frameworks/installed
WITH_FRAMEWORKS := $(dir $(FRAMEWORKS))bin/python
PACKAGES_OF = $$($1 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

$(FRAMEWORKS): make/frameworks.mk | $(INSTALLED)
	$(PYTHON) -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$(call PACKAGES_OF,$(PYTHON))')" > "$(call PACKAGES_OF,$(WITH_FRAMEWORKS))/main.pth"
	$(WITH_FRAMEWORKS) -m pip install --quiet --no-compile docling sentence-transformers
	touch $@

.PHONY: test-frameworks
# Run unedited scripts under `python` and `vitops run`. It downloads granite-docling, a ViT and MiniLM, about 1 GB.
test-frameworks: $(FRAMEWORKS)
	$(WITH_FRAMEWORKS) -m pytest -q -m slow tests/trained/test_frameworks.py tests/integrations/test_enable.py
