"""The CPU in the place of a GPU, with stand-ins for the flash libraries."""

import sys
from dataclasses import replace
from math import inf

from tests.flash import libraries
from tests.flash.strict_kernel import StrictKernel
from vitops.kernels import devices
from vitops.kernels.choice import registry
from vitops.kernels.flash import versions


class PretendGpu:
    """Makes the CPU pass for a GPU on which only the flash backends, `sdpa` and `reference` are registered."""

    def __init__(self, monkeypatch, aten):
        self._monkeypatch, self._aten = monkeypatch, aten
        kept = {name: registry.find(name) for name in ("flash_attn", "torch_flash", "sdpa", "reference")}
        monkeypatch.setattr(registry, "_backends", kept)
        monkeypatch.setattr(registry, "_unavailable", {"torch_flash": "not installed by this test"})
        for version in versions.ALL:
            for name in version.modules:
                monkeypatch.setitem(sys.modules, name, None)
        self.become("sm_90")

    def become(self, architecture):
        self._monkeypatch.setattr(devices, "architecture", lambda device: architecture)

    def install(self, library):
        """Install "aten" or a version of flash-attn. Returns its kernel, which records its calls."""
        newer = library in (3, 4)
        kernel = StrictKernel(empty_lse=-inf if newer else inf, reads_past_segments=newer)
        if library == "aten":
            libraries.register_in_aten(kernel, self._aten)
            registry._unavailable["torch_flash"] = None
        else:
            for name, module in getattr(libraries, f"version_{library}")(kernel).items():
                self._monkeypatch.setitem(sys.modules, name, module)
        return kernel

    def add_triton(self):
        """A backend that takes every call, at the rank of `triton`."""
        registry.add(replace(registry.find("reference"), name="triton", priority=20))
