"""Bad input gets an error that names the argument and the value found."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import vitops
from tests.support.packs import pack, tables
from vitops.kernels.calls import AttentionCall
from vitops.ops.attention import checked_call

Q, K, V, OFFSETS = pack(device="cpu")
COS, SIN = tables(device="cpu")

BAD_TENSORS = [
    ({"q": Q[0]}, ValueError, r"q must be \[tokens.*got shape \[2, 8\]"),
    ({"v": V[..., :0]}, ValueError, r"v must be \[tokens.*got shape \[8, 2, 0\]"),
    ({"q": Q.int()}, TypeError, "q must be float16.*got torch.int32"),
    ({"k": K.half()}, TypeError, "k must have q's dtype, torch.float32, got torch.float16"),
    ({"k": K[..., :4]}, ValueError, "k must have q's head size, 8, got 4"),
    ({"v": V[:7]}, ValueError, r"v must have k's tokens and heads, \[8, 2\], got \[7, 2\]"),
    ({"q": Q.repeat(1, 2, 1)[:, :3]}, ValueError, "k's head count must divide q's, 3, got 2"),
    ({"k": K[:6], "v": V[:6]}, ValueError, "without cu_seqlens_k, k must have q's 8 tokens, got 6"),
    ({"cu_seqlens": OFFSETS.float()}, TypeError, "cu_seqlens must be int32 or int64, got torch.float32"),
    ({"cu_seqlens": OFFSETS[None]}, ValueError, r"cu_seqlens must be \[segments \+ 1\], got shape \[1, 3\]"),
    ({"cu_seqlens": OFFSETS[:0]}, ValueError, r"cu_seqlens must be \[segments \+ 1\], got shape \[0\]"),
    ({"cu_seqlens_k": OFFSETS[:2]}, ValueError, r"cu_seqlens_k must have shape \[3\], got \[2\]"),
    ({"scale": float("nan")}, ValueError, "scale must be finite.*got nan"),
    ({"scale": -1e31}, ValueError, r"scale must be finite and at most 1e\+30 in size, got -1e\+31"),
    ({"window": (-2, 3)}, ValueError, r"window must be \(left, right\).*got \(-2, 3\)"),
    ({"window": (1, 2, 3)}, ValueError, r"window must be \(left, right\).*got \(1, 2, 3\)"),
]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("changes", "error", "message"), BAD_TENSORS)
def test_attention_arguments(changes, error, message, device):
    arguments = {"q": Q, "k": K, "v": V, "cu_seqlens": OFFSETS} | changes
    arguments = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    with pytest.raises(error, match=message):
        torch.ops.vitops.varlen_attention(**arguments)


def test_host_offsets_during_graph_capture(monkeypatch):
    """A replay would not see their new values, whichever backend ran."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with FakeTensorMode():
        q, on_gpu = torch.empty(8, 2, 8, device="cuda"), torch.empty(3, dtype=torch.int64, device="cuda")
    assert checked_call(AttentionCall, q, q, q, on_gpu)
    for offsets in ((OFFSETS, None), (on_gpu, OFFSETS)):
        with pytest.raises(ValueError, match="a CUDA graph cannot follow cu_seqlens on the CPU"):
            checked_call(AttentionCall, q, q, q, *offsets)


def test_a_trained_scale_is_refused():
    scale = torch.tensor(0.3, requires_grad=True)
    with pytest.raises(TypeError, match="scale must be a number, got a tensor"):
        vitops.varlen_attention(Q, K, V, OFFSETS, scale=scale)
    with pytest.raises(TypeError, match="scale must be a number"):
        vitops.rotary_attention(Q, K, V, COS, SIN, OFFSETS, scale=scale)


def test_mixed_devices():
    with pytest.raises(ValueError, match="k must be on q's device, cpu, got meta"):
        vitops.varlen_attention(Q, K.to("meta"), V, OFFSETS)
    with pytest.raises(ValueError, match="cu_seqlens must be on the CPU or on q's device, cpu, got meta"):
        vitops.varlen_attention(Q, K, V, OFFSETS.to("meta"))


@pytest.mark.parametrize(
    ("cos", "sin", "error", "message"),
    [
        (COS.repeat(1, 2), SIN.repeat(1, 2), ValueError, "at most 4 for a head size of 8, got 8.*pass half"),
        (COS[:7], SIN[:7], ValueError, r"cos and sin must be \[..., tokens, pairs\].*got \[7, 4\]"),
        (COS[None], SIN[None], ValueError, r"cos and sin must be \[..., tokens, pairs\].*got \[1, 8, 4\]"),
        (COS, SIN[:, :3], ValueError, r"sin must have shape \[8, 4\], got \[8, 3\]"),
        (COS, SIN.half(), TypeError, "sin must have cos's dtype"),
        (COS.long(), SIN.long(), TypeError, "cos must be float16.*got torch.int64"),
    ],
)
def test_tables(cos, sin, error, message):
    for call in (
        lambda: vitops.rotary(Q, cos, sin),
        lambda: vitops.rotary_qk(Q, K, cos, sin),
        lambda: vitops.rotary_attention(Q, K, V, cos, sin, OFFSETS),
    ):
        with pytest.raises(error, match=message):
            call()


def test_rotary_shapes():
    with pytest.raises(ValueError, match=r"batch sizes must broadcast to x's, \[2\], got \[3\]"):
        vitops.rotary(Q.expand(2, -1, -1, -1), COS.expand(3, -1, -1), SIN.expand(3, -1, -1))
    with pytest.raises(ValueError, match=r"k may differ from q.*got \[7, 2, 8\]"):
        vitops.rotary_qk(Q, K[:7], COS, SIN)


def test_backward_ops_check_their_arguments():
    out, lse = vitops.varlen_attention(Q, K, V, OFFSETS, return_lse=True)
    with pytest.raises(ValueError, match=r"lse must have shape \[2, 8\], got \[8, 2\]"):
        torch.ops.vitops.varlen_attention_backward(out, None, out, lse.T, Q, K, V, OFFSETS)
    with pytest.raises(ValueError, match="grad_out must have shape"):
        torch.ops.vitops.rotary_attention_backward(out[:4], None, out, lse, Q, K, V, COS, SIN, OFFSETS)
    with pytest.raises(ValueError, match="q and k must be given together, got q alone"):
        torch.ops.vitops.rotary_qk_backward(Q, K, Q, None, COS, SIN)
