"""The checks that the other tests rely on can fail."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from vitops.kernels.triton.interpreter import is_interpreted

pytestmark = [
    pytest.mark.skipif(not is_interpreted(), reason="needs TRITON_INTERPRET=1"),
    pytest.mark.usefixtures("repairs"),
]


@triton.jit
def copy(source, target, source_start, target_start, count):
    lanes = tl.arange(0, 16)
    tl.store(target + target_start + lanes, tl.load(source + source_start + lanes, lanes < count), lanes < count)


@triton.jit
def square_plus_product(x, y, out):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
    left, right = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, (left * left).to(tl.float32) + tl.dot(left, right))


@triton.jit
def sum_of_multiples(out, count, factor):
    total = 0
    for index in range(count):
        total += index * factor
    tl.store(out, total)


def test_masked_lanes_may_point_anywhere():
    source, target = torch.arange(10.0), torch.zeros(10)
    copy[(1,)](source, target, 0, 0, 10)
    assert torch.equal(source, target)


@pytest.mark.parametrize("by", [-1, 1])
@pytest.mark.parametrize("access", ["load", "store"])
def test_an_access_one_element_outside_a_view_is_caught(access, by):
    source, target = torch.ones(30), torch.zeros(30)
    starts = (by, 0) if access == "load" else (0, by)
    with pytest.raises(InterpreterError, match=f"{access} out of bounds"):
        copy[(1,)](source[10:20], target[10:20], *starts, 10)
    assert not target.any()


def test_bfloat16_is_computed_and_rounded_as_pytorch_does():
    # Small integers keep the sums exact, so only the roundings to bfloat16 are left.
    x, y = torch.randint(-100, 100, (2, 16, 16), generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.empty_like(x)
    square_plus_product[(1,)](x, y, out)
    assert torch.equal(out, ((x * x).double() + x.double() @ y.double()).bfloat16())


def test_a_loop_takes_its_bound_from_an_argument():
    out = torch.zeros(1, dtype=torch.int32)
    sum_of_multiples[(1,)](out, 4, 10)
    assert out.item() == 60


def test_int32_overflow_is_caught():
    with pytest.raises(InterpreterError, match="int32 overflow"):
        sum_of_multiples[(1,)](torch.zeros(1, dtype=torch.int32), 3, 2**30)
