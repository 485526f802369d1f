"""The contract holds for any lengths, heads, head sizes, dtypes, strides and masks, on every backend."""

import pytest
from hypothesis import strategies as st

from tests.support import drawn
from vitops.kernels import registry


def check_both_ways(backend, cases):
    # An example takes the interpreter about a second, and makes a GPU compile.
    examples = drawn.EXAMPLES // 3 if backend.name == "triton" else drawn.EXAMPLES

    @drawn.for_all(cases, st.sampled_from(backend.dtypes), examples=examples)
    def _(case, dtype):
        case.check(backend.name, dtype, backend.device)
        case.check(backend.name, dtype, backend.device, backward=True)


def test_attention(each_backend):
    # On only a few numbers the ratio of two errors is chance. The flash kernels decline a gradient of lse.
    check_both_ways(each_backend, drawn.attention_cases(lse_grad=not each_backend.library, one_at_least=20))


def test_rotary(each_backend):
    if registry.find(each_backend.name).rotary is None:
        pytest.skip("has no rotary kernel")
    check_both_ways(each_backend, drawn.rotary_cases())
