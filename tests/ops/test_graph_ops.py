"""`masked_attention` and `segment_attention`, called as a user may. Their use in graphs is tested with the models."""

import pytest
import torch
import torch.nn.functional as F

from vitops.testing import _oracle as oracle

ops = torch.ops.vitops
Q, K, V = torch.randn(3, 2, 2, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"must be \[B, H, T, D\]"),
        ({"k": K[:1], "v": V[:1]}, ValueError, r"must be \[B, H, T, D\]"),
        ({"v": V.float()}, TypeError, "v must have q's dtype"),
        ({"mask": torch.ones(6, 5) > 0}, ValueError, r"broadcast to \[2, 2, 6, 6\], got \[6, 5\]"),
        ({"mask": torch.ones(6, 6).long()}, TypeError, "mask must be bool"),
        ({"mask": torch.ones(6, 6), "is_causal": True}, ValueError, "is_causal cannot"),
        ({"mask": torch.ones(6, 6, requires_grad=True)}, NotImplementedError, "mask gets no gradient"),
        ({"softcap": 2.0}, ValueError, "softcap needs a mask of floats"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ],
)
def test_masked_attention_refuses(change, error, message):
    with pytest.raises(error, match=message):
        ops.masked_attention(**{"q": Q, "k": K, "v": V} | change)


@pytest.mark.parametrize("mask", [None, torch.arange(6) < torch.tensor([6, 2]).view(2, 1, 1, 1), Q[0, :, :, :1]])
def test_masked_attention_is_sdpa(mask, small_calls_reach_our_op):
    def results(function):
        leaves = [x.clone().requires_grad_() for x in (Q, K, V)]
        out = function(*leaves, mask)
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    torch.testing.assert_close(results(ops.masked_attention), results(F.scaled_dot_product_attention))


def test_segment_attention_lines_up_the_last_query_and_checks_its_offsets():
    q, k, v = (x.flatten(0, 1).transpose(0, 1) for x in (Q, K, V))
    out = ops.segment_attention(q, k, v, torch.tensor([0, 2, 5]), torch.tensor([0, 4, 6]), 0.3, True)
    torch.testing.assert_close(out, oracle.attention(q, k, v, (2, 3), (4, 2), 0.3, causal=True)[0])
    for offsets in ([0, 7], [1, 6], [0, 4, 2]):
        with pytest.raises(ValueError, match="cu_seqlens must"):
            ops.segment_attention(q, k, v, torch.tensor(offsets))
