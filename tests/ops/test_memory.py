"""Memory is linear in the token count, forward and backward."""

from math import inf

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.packs import pack
from vitops.kernels import blocks, reference, sdpa
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.testing import CASES


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return outputs


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_SCORES", 1000)


def test_a_block_fits_a_gpus_launch_grid():
    q, k, v, offsets = pack((1,) * 70_000)
    call = AttentionCall(q, k, v, offsets, offsets, None, 1.0, (-1, -1))
    assert [block.queries.count for block in blocks.blocks(call, inf)] == [65_535, 4_465]


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0)])
@pytest.mark.parametrize("backend", [reference, sdpa], ids=["reference", "sdpa"])
def test_no_tensor_grows_with_the_square(backend, window):
    def largest(tokens):
        q, k, v, offsets = pack((tokens,))
        fields = q, k, v, offsets, offsets, None, 1.0, window
        with LargestTensor() as mode:
            out, lse = backend.attention(AttentionCall(*fields))
            backend.attention_backward(AttentionBackwardCall(*fields, out, lse, out, None))
        return mode.elements

    assert largest(1024) <= 4 * largest(256)


@pytest.mark.parametrize(
    "case", [case for case in CASES if "window" in case.name or "causal" in case.name], ids=lambda case: case.name
)
@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_many_blocks_a_segment(backend, case):
    case.check(backend, torch.float64)
    case.check(backend, torch.float64, backward=True)
