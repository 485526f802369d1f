"""The CPU in the place of a GPU, with stand-ins for the flash libraries."""

import sys
from dataclasses import replace
from math import inf

import torch
from torch.nn.attention import SDPBackend

from tests.flash import efficient_kernel, libraries
from tests.flash.strict_kernel import StrictKernel
from vitops._internals import torch as internals
from vitops.kernels import devices
from vitops.kernels.choice import registry
from vitops.kernels.flash import versions


class PretendGpu:
    """Makes the CPU pass for a GPU on which only the flash backends, `sdpa` and `reference` can run."""

    def __init__(self, monkeypatch, aten):
        self._monkeypatch, self._aten = monkeypatch, aten
        kept = {name: registry.find(name) for name in ("flash_attn", "cudnn", "torch_flash", "sdpa", "reference")}
        kept["cpu"] = replace(registry.find("cpu"), attention=None, attention_backward=None, rotary=None)
        monkeypatch.setattr(registry, "_backends", kept)
        monkeypatch.setattr(
            registry, "_unavailable", dict.fromkeys(("torch_flash", "cudnn", "cpu"), "not installed by this test")
        )
        for version in versions.ALL:
            for name in version.modules:
                monkeypatch.setitem(sys.modules, name, None)
        self.efficient_calls = []
        efficient_kernel.register(aten, self.efficient_calls)
        self.become("sm_90")

    def become(self, architecture):
        self._monkeypatch.setattr(devices, "architecture", lambda device: architecture)
        registry.forget_choices()

    def install(self, library):
        """Install "aten", "4 behind aten" or a version of flash-attn. Returns its kernel, which records its calls."""
        newer, is_version_4 = library in (3, 4, "4 behind aten"), library in (4, "4 behind aten")
        kernel = StrictKernel(-inf if newer else inf, newer, backward_multiple=32 if is_version_4 else 8)
        kernel.rounds_after_the_caps_factor = library == 2
        if library == "4 behind aten":
            self._monkeypatch.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: "FA4", raising=False)
        if library in ("aten", "4 behind aten"):
            libraries.register_in_aten(kernel, self._aten)
            registry._unavailable["torch_flash"] = None
        else:
            for name, module in getattr(libraries, f"version_{library}")(kernel).items():
                self._monkeypatch.setitem(sys.modules, name, module)
        registry.forget_choices()
        return kernel

    def add_cudnn(self):
        """Behind aten's real schema. As in PyTorch, SDPA chooses it from sm_90 on. Returns the shapes that it gets."""
        shapes = []

        def forward(q, k, v, bias, with_lse, *options, scale):
            assert (bias, with_lse, any(options)) == (None, True, False)
            assert all(x.stride(3) == 1 and x.data_ptr() % 16 == 0 for x in (q, k, v))
            shapes.append(tuple(q.shape))
            scores = q.float() @ k.float().mT * scale
            out, nothing = torch.empty_like(q).copy_(scores.softmax(3) @ v.float()), torch.empty(0)
            return out, scores.logsumexp(3, keepdim=True), nothing, nothing, 0, 0, nothing, nothing, nothing

        def choice(q, k, v):
            if not torch.backends.cuda.math_sdp_enabled():
                raise RuntimeError("No available kernel. Aborting execution.")
            is_new = devices.cuda_generation(q.device) in (9, 10)
            return (SDPBackend.CUDNN_ATTENTION if is_new else SDPBackend.FLASH_ATTENTION).value

        self._aten.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        self._monkeypatch.setattr(internals, "sdpa_choice", choice)
        registry._unavailable["cudnn"] = None
        registry.forget_choices()
        return shapes

    def add_triton(self):
        """A backend that takes every call, at the rank of `triton`."""
        stand_in = replace(registry.find("reference"), name="triton", priority=20, is_fused_on=lambda *kind: True)
        registry.add(stand_in)
