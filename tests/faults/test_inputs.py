"""Inputs on which other libraries have been silently wrong, through the wrappers, on every backend."""

from math import inf, nan

import pytest
import torch

import vitops
from tests.support.packs import assert_right, pack, tables
from vitops.testing import _oracle as oracle
from vitops.testing._layouts import lay_out

HALF = torch.float16  # the one dtype that every backend takes and that shows a small error


@pytest.fixture
def device(each_backend):
    return each_backend.device


@pytest.fixture(params=["plain", "fused"])
def attend(request, device):
    """`varlen_attention`, or `rotary_attention` with tables that turn nothing."""

    def fused(q, k, v, cu_seqlens, **options):
        zeros = torch.zeros(len(q), q.shape[2] // 2, device=device)
        return vitops.rotary_attention(q, k, v, zeros + 1, zeros, cu_seqlens, **options)

    return vitops.varlen_attention if request.param == "plain" else fused


def out_and_gradients(attend, q, k, v, grad_out, cu_seqlens):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves, cu_seqlens)
    return out, *torch.autograd.grad(out, leaves, grad_out)


@pytest.mark.parametrize("layout", ["packed", "every other", "odd offset", "expanded"])
def test_views_give_the_same_as_contiguous_copies(attend, device, layout):
    q, k, v, cu_seqlens = pack((5, 3), HALF, device=device)
    views = lay_out([q, k, v, q.cos()], layout)
    copies = [x.contiguous() for x in views]
    results = out_and_gradients(attend, *views, cu_seqlens)
    torch.testing.assert_close(results, out_and_gradients(attend, *copies, cu_seqlens), rtol=0, atol=0)
    assert_right(results[0], *copies[:3])


def test_nan_past_the_last_offset(attend, device):
    q, k, v, _ = pack((16,), HALF, device=device)
    tensors = [x.index_fill(0, torch.arange(11, 16, device=device), nan) for x in (q, k, v, q.cos())]
    results = out_and_gradients(attend, *tensors, torch.tensor([0, 5, 11], device=device))
    for result in results:
        assert result[:11].isfinite().all()
        assert (result[11:] == 0).all()
    assert_right(results[0][:11], q[:11], k[:11], v[:11], (5, 6))


def test_empty_segments(attend, device):
    q, k, v, _ = pack((9,), HALF, device=device)
    assert_right(attend(q, k, v, torch.tensor([0, 4, 4, 4, 9], device=device)), q, k, v, (4, 5))


def test_no_tokens(attend, device):
    x = torch.empty(0, 2, 8, dtype=HALF, device=device)
    results = out_and_gradients(attend, x, x, x, x, torch.tensor([0], device=device))
    assert [result.shape for result in results] == [x.shape] * 4


@pytest.mark.parametrize(
    ("offsets", "error", "cause"),
    [
        ([0, 8, 16], ValueError, "must end at or before the 8 tokens given, got 16"),
        ([0, 6, 3, 8], ValueError, "must never fall, got 3 after 6 at index 2"),
        ([0, -1, 8], ValueError, "must never fall, got -1 after 0"),
        ([3, 5], ValueError, "must start at 0, got 3: pass cumulative offsets, not lengths"),
        ([0.0, 3.0, 8.0], TypeError, "must be int32 or int64, got torch.float32"),
    ],
    ids=str,
)
def test_bad_offsets(device, offsets, error, cause):
    q, k, v, _ = pack((8,), HALF, device=device)
    bad = torch.tensor(offsets)
    with pytest.raises(error, match=f"cu_seqlens {cause}"):
        vitops.varlen_attention(q, k, v, bad)
    with pytest.raises(error, match=f"cu_seqlens {cause}"):
        vitops.rotary_attention(q, k, v, *tables(device=device), bad)
    with pytest.raises(error, match=f"cu_seqlens_k {cause}"):
        vitops.varlen_attention(q, k, v, torch.zeros(len(bad), dtype=torch.int32), bad)


@pytest.mark.parametrize("hint", [torch.tensor(9), torch.tensor(1), 0, 2, 10**6], ids=repr)
def test_any_max_seqlen(attend, device, hint):
    q, k, v, cu_seqlens = pack((5, 9), HALF, device=device)
    assert_right(attend(q, k, v, cu_seqlens, max_seqlen=hint), q, k, v, (5, 9))


@pytest.mark.parametrize("active", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("v_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_q_and_k_with_a_half_precision_v_under_autocast(attend, device, active, v_dtype):
    q, k, v, cu_seqlens = pack(device=device)
    v = v.to(v_dtype)
    with torch.autocast(device, dtype=active):
        out, *grads = out_and_gradients(attend, q, k, v, q.to(active), cu_seqlens)
    assert [x.dtype for x in (out, *grads)] == [active, torch.float32, torch.float32, v_dtype]
    assert_right(out, q.to(active), k.to(active), v.to(active))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "table_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str
)
def test_tables_of_another_dtype_cost_one_rounding(device, dtype, table_dtype, interleaved):
    """With few bits in each, the products and their sum are exact in float32, so there is one right answer."""
    x = pack((40,), device=device)[0].mul(32).round().clamp(-127, 127).to(dtype)
    cos, sin = (table.mul(4096).round().div(4096).to(table_dtype) for table in tables(40, device=device))
    exact = oracle.rotary(x.double(), cos.double(), sin.double(), interleaved)
    torch.testing.assert_close(vitops.rotary(x, cos, sin, interleaved=interleaved), exact.to(dtype), rtol=0, atol=0)
    with pytest.raises(ValueError, match="if the tables are full width, pass half"):
        vitops.rotary(x, cos.repeat(1, 2), sin.repeat(1, 2), interleaved=interleaved)


def test_scores_past_the_range_of_float16(attend, device):
    _, _, v, cu_seqlens = pack((20,), HALF, head_size=80, device=device)
    forty = torch.full_like(v, 40)
    out, lse = attend(forty, forty, v, cu_seqlens, return_lse=True)
    torch.testing.assert_close(out, v.double().mean(0).expand_as(v).to(HALF), rtol=0, atol=1e-3)
    assert (lse < inf).all()


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("holder", [0, 1], ids=["q", "k"])
def test_an_overflow_upstream_is_not_hidden(device, holder, value):
    *inputs, cu_seqlens = pack((8, 130), HALF, device=device)
    inputs = [x.abs() for x in inputs]  # so that an infinite score is a positive one
    inputs[holder][[2, 10], 0, 3] = value
    for result in out_and_gradients(vitops.varlen_attention, *inputs, inputs[2], cu_seqlens):
        assert not result[[2, 10], 0].isfinite().any()
        assert result[:, 1].isfinite().all()


def test_a_compiled_call_follows_new_offsets_and_hints(attend, device):
    torch._dynamo.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    q, k, v, cu_seqlens = pack((5, 9, 2), HALF, device=device)
    compiled(q, k, v, cu_seqlens, max_seqlen=9)
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ((16, 0, 0), (1, 4, 11)):
            cu_seqlens[1:] = torch.tensor(lengths).cumsum(0)
            assert_right(compiled(q, k, v, cu_seqlens, max_seqlen=max(lengths)), q, k, v, lengths)


@pytest.mark.parametrize("tokens", [5, 130])
def test_a_query_whose_scores_are_all_minus_infinity(each_backend, tokens):
    if each_backend.library:
        pytest.skip("a flash kernel gives such a row an lse of its own choosing")
    q, k, v = torch.ones(3, tokens, 1, 16, dtype=torch.bfloat16, device=each_backend.device)
    q[2, 0, 0] = -torch.inf
    _, lse = vitops.varlen_attention(q, k, v, torch.tensor([0, tokens], device=q.device), return_lse=True)
    assert (lse[0] == -torch.inf).nonzero().tolist() == [[2]]


def test_an_output_may_be_written_to(each_backend):
    q = torch.ones(10, 2, 16, dtype=each_backend.dtypes[0], device=each_backend.device, requires_grad=True)
    for result in vitops.varlen_attention(q, q, q, torch.tensor([0, 10], device=q.device), return_lse=True):
        before = result.clone()
        assert torch.equal(result.mul_(2), 2 * before)
