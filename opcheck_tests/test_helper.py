"""`vitops.testing.opcheck` on ops with planted faults."""

import pytest
import torch
from torch.testing._internal.optests import OpCheckError

from vitops.testing import opcheck

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture
def make_op(request):
    name = "".join(filter(str.isalnum, request.node.name))
    with torch.library._scoped_library("planted", "FRAGMENT") as library:

        def make(run, fake):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, run, "CPU")
            torch.library.register_fake(f"planted::{name}", fake, lib=library)
            return getattr(torch.ops.planted, name)

        yield make


def doubled(x):
    return (x.float() * 2).to(x.dtype).contiguous()


def fresh(x):
    return x.new_empty(x.shape)


def writes_its_input(x):
    x.copy_(doubled(x))
    return doubled(x)


@pytest.mark.parametrize("dtype", [torch.float32, *FLOAT8], ids=str)
def test_a_sound_op_passes(make_op, dtype):
    results = opcheck(make_op(doubled, fresh), (torch.randn(3, 4).to(dtype),))
    assert len(results) == 5
    assert set(results.values()) == {"SUCCESS"}


def test_wrong_fake_shape(make_op):
    with pytest.raises(OpCheckError, match="test_faketensor"):
        opcheck(make_op(doubled, lambda x: x.new_empty(x.shape[::-1])), (torch.randn(3, 4),))


def test_wrong_fake_stride(make_op):
    op = make_op(doubled, torch.empty_like)
    opcheck(op, (torch.randn(3, 4),))
    with pytest.raises(AssertionError, match=r"strides \(3, 1\), but its fake's are \(1, 4\)"):
        opcheck(op, (torch.randn(3, 4).T,))


@pytest.mark.parametrize("dtype", [torch.float32, *FLOAT8], ids=str)
def test_hidden_write(make_op, dtype):
    x = torch.ones(3, 4).to(dtype)
    with pytest.raises(OpCheckError, match="not defined as mutable but was mutated"):
        opcheck(make_op(writes_its_input, fresh), (x,))
    assert (x.float() == 1).all()


def test_custom_op_and_keywords():
    @torch.library.custom_op("planted_custom::scaled", mutates_args=())
    def scaled(x: torch.Tensor, *, by: float) -> torch.Tensor:
        return x * by

    scaled.register_fake(lambda x, *, by: torch.empty_like(x))
    assert opcheck(scaled, [torch.randn(3)], {"by": 2.0})["test_output_strides"] == "SUCCESS"


def test_not_an_op():
    with pytest.raises(TypeError, match="op must be an operator"):
        opcheck(doubled, (torch.randn(3),))
