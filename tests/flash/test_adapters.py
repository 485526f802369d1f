"""The adapters alone, around a kernel with a vendor's demands."""

from types import SimpleNamespace

import pytest
import torch

import vitops
from vitops.kernels import devices, reference
from vitops.kernels.adapt import adapters
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.choice import registry
from vitops.testing import CASES

NAMES = ("grouped heads", "wider values", "narrower values", "head size 128", "odd storage offset", "expanded")


def demanding_kernel(call):
    backward = isinstance(call, AttentionBackwardCall)
    for x in (call.q, call.k, call.v, *((call.out, call.grad_out) if backward else ())):
        assert (x.shape[2], x.is_contiguous(), x.data_ptr() % 16) == (128, True, 0)
    assert call.scale > 0
    return reference.attention_backward(call) if backward else reference.attention(call)


@pytest.mark.parametrize("name", [*NAMES, "negative scale", "zero scale"])
def test_fixed_head_size_and_contiguous_inputs(monkeypatch, name):
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    kernel = adapters.positive_scale(adapters.padded_heads(adapters.contiguous_inputs(demanding_kernel), lambda _: 128))
    vitops.register_backend("vendor", attention=kernel, attention_backward=kernel)
    (case,) = [case for case in CASES if case.name == name]
    for backward in (False, True):
        case.check("vendor", torch.bfloat16, backward=backward)


@pytest.mark.parametrize("adapter", [adapters.contiguous_inputs, adapters.aligned_inputs])
def test_contiguous_tensor_at_an_odd_address_is_copied(adapter):
    x = torch.randn(1 + 4 * 2 * 8)[1:].view(4, 2, 8)
    seen = adapter(lambda call: call.q)(AttentionCall(x, x, x, None, None, None, 1.0, (-1, -1)))
    assert seen.data_ptr() % 16 == 0
    assert torch.equal(seen, x)


@pytest.mark.parametrize(("hip", "expected"), [(None, "sm_100"), ("7.0", "gfx942")])
def test_architecture_names(monkeypatch, hip, expected):
    properties = SimpleNamespace(major=10, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert devices.architecture.__wrapped__(torch.device("cuda", 0)) == expected
