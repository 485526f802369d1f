"""Kernels that make every demand that `register_backend` can meet still pass the conformance cases."""

from dataclasses import fields, replace

import pytest
import torch

import vitops
from tests.support.packs import DEVICE, pack
from vitops.kernels import reference
from vitops.testing import CASES

SMALL_HEADS = [case for case in CASES if not case.large and case.head_size <= 96]


def assert_contiguous(call):
    values = [getattr(call, field.name) for field in fields(call)] + list(getattr(call, "xs", ()))
    assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in values if isinstance(x, torch.Tensor))


def demanding(kernel):
    def strict(call):
        assert_contiguous(call)
        assert call.q.shape[2] == call.k.shape[2] == call.v.shape[2] == 96
        assert call.cu_seqlens.is_cpu
        assert (sum(call.lengths), sum(call.lengths_k)) == (len(call.q), len(call.k))
        assert min(call.lengths + call.lengths_k) > 0
        return kernel(call)

    return strict


def turn(x, cos, sin, interleaved):
    if interleaved:
        partner = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)
    return (x * cos.unsqueeze(-2).double() + partner * sin.unsqueeze(-2).double()).to(x.dtype)


def rotary(call):
    assert_contiguous(call)
    assert not call.inverse
    return tuple(turn(x, call.cos, call.sin, call.interleaved) for x in call.xs)


def fused(call):
    width = call.cos.shape[1]
    q, k = (
        torch.cat([turn(x[..., :width], call.cos, call.sin, call.interleaved), x[..., width:]], 2)
        for x in (call.q, call.k)
    )
    return reference.attention(replace(call, q=q, k=k))


@pytest.fixture(autouse=True)
def vendor(own_registry):
    vitops.register_backend(
        "vendor",
        attention=demanding(lambda call: reference.attention(call)[0]),
        rotary_attention=demanding(fused),
        attention_backward=demanding(reference.attention_backward),
        rotary=rotary,
        head_size=96,
        host_lengths=True,
        contiguous=True,
        full_width_tables=True,
    )


@pytest.mark.parametrize("case", SMALL_HEADS, ids=lambda case: case.name)
def test_cases(case):
    case.check("vendor", torch.float64, DEVICE)
    case.check("vendor", torch.float64, DEVICE, backward=True)


def test_a_larger_head_goes_elsewhere():
    explanation = vitops.explain(vitops.varlen_attention, *pack(head_size=97))
    assert explanation.reasons["vendor"] == "takes head sizes up to 96, not 97"
