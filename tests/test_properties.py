"""The contract holds for any lengths, heads, head sizes, dtypes, strides and masks, on every backend."""

import importlib
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import vitops
from tests.support import drawn
from tests.support.cases import check_on_one_forward_pass
from tests.support.packs import tables
from vitops.kernels.choice import registry


def examples_for(backend):
    # An example takes the interpreter seconds, and makes a GPU compile.
    return drawn.EXAMPLES // 5 if backend.name == "triton" else drawn.EXAMPLES


def check_both_ways(backend, cases):
    @drawn.for_all(cases, st.sampled_from(backend.dtypes), examples=examples_for(backend))
    def _(case, dtype):
        if (backend.name, backend.device) == ("triton", "cpu"):
            check_on_one_forward_pass(case, backend.name, dtype, backend.device)
        else:
            case.check(backend.name, dtype, backend.device)
            case.check(backend.name, dtype, backend.device, backward=True)


def test_attention(each_backend):
    # On only a few numbers the ratio of two errors is chance. The flash kernels decline a gradient of lse.
    check_both_ways(each_backend, drawn.attention_cases(lse_grad=not each_backend.library, one_at_least=20))


def test_rotary(each_backend):
    if registry.find(each_backend.name).rotary is None:
        pytest.skip("has no rotary kernel")
    check_both_ways(each_backend, drawn.rotary_cases())


def test_any_strides_give_the_same_as_contiguous_copies(each_backend):
    """They may overlap, repeat or leave gaps."""
    memory = torch.randn(20_000, generator=torch.Generator().manual_seed(0)).to(each_backend.device, torch.float16)
    stride = st.sampled_from([1, 0, 2, 8, 16, 17, 32, 200])
    places = st.tuples(st.tuples(stride, stride, st.just(1) | stride), st.integers(0, 9))
    cu_seqlens, (cos, sin) = torch.tensor([0, 1, 2, 9]), tables(9, 8, device=each_backend.device)

    def results(q, k, v, grad_out, fused):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        attend = partial(vitops.rotary_attention, cos=cos, sin=sin) if fused else vitops.varlen_attention
        out = attend(*leaves, cu_seqlens=cu_seqlens)
        return out, *torch.autograd.grad(out, leaves, grad_out)

    @drawn.for_all(st.tuples(*[places] * 4), st.booleans(), examples=examples_for(each_backend))
    def _(drawn_places, fused):
        views = [memory.as_strided((9, 2, 16), *place) for place in drawn_places]
        copies = [view.clone(memory_format=torch.contiguous_format) for view in views]
        for result, expected in zip(results(*views, fused), results(*copies, fused), strict=True):
            one_rounding = torch.finfo(result.dtype).eps * max(expected.abs().max().item(), 1)  # BLAS may sum otherwise
            torch.testing.assert_close(result, expected, rtol=0, atol=one_rounding)


def test_the_examples_do_not_depend_on_what_is_imported(tmp_path, monkeypatch):
    def examples():
        seen = []
        drawn.for_all(st.integers(0, 10**6), examples=200)(lambda number: seen.append(number))
        return seen

    before = examples()
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {list(range(5000, 5300))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_numbers")
    assert examples() == before
