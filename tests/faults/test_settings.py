"""Modes and global settings, on every backend: each gives the right result or is refused by name."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

import vitops
from tests.support.packs import assert_right, pack, tables
from vitops.testing import _oracle as oracle


@pytest.fixture
def arguments(each_backend):
    q, k, v, cu_seqlens = pack((5, 3), torch.float16, device=each_backend.device)
    return q, k, v, *tables(device=each_backend.device), cu_seqlens


def assert_rotated_and_right(out, q, k, v, cos, sin, cu_seqlens):
    assert_right(out, oracle.rotary(q, cos, sin, False), oracle.rotary(k, cos, sin, False), v)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "another default device": partial(torch.device, "meta"),
    "float64 by default": partial(default_dtype, torch.float64),
    "bfloat16 by default": partial(default_dtype, torch.bfloat16),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_defaults_change_nothing(arguments, setting):
    def results():
        leaves = [x.detach().requires_grad_() for x in arguments[:5]]
        out, lse = vitops.rotary_attention(*leaves, arguments[5], window=(3, 1), return_lse=True)
        return out, lse, *torch.autograd.grad(out, leaves, arguments[0])

    with SETTINGS[setting]():
        changed = results()
    torch.testing.assert_close(changed, results(), rtol=0, atol=0)


def test_inference_mode(arguments):
    with torch.inference_mode():
        out = vitops.rotary_attention(*[x.clone() for x in arguments])
    assert_rotated_and_right(out, *arguments)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_over_values_and_offsets(arguments):
    q, k, v, *_, cu_seqlens = arguments
    attend = torch.vmap(vitops.varlen_attention, in_dims=(1, None, None, 0))
    out = attend(torch.stack([q, -q], dim=1), k, v, torch.stack([cu_seqlens, cu_seqlens.new_tensor([0, 1, 8])]))
    assert_right(out[0], q, k, v)
    assert_right(out[1], -q, k, v, (1, 7))


def test_a_second_derivative(arguments):
    q = arguments[0].detach().requires_grad_()
    (grad,) = torch.autograd.grad(vitops.rotary_attention(q, *arguments[1:]).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()
