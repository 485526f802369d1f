"""Which GPU backend, and which version of flash-attn, a call gets."""

import sys
from math import inf
from types import SimpleNamespace

import pytest
import torch

import vitops
from tests.flash.strict_kernel import StrictKernel
from vitops.kernels import known_offsets
from vitops.kernels.choice import registry, tuning
from vitops.kernels.choice.tuning_format import Shape
from vitops.testing._attention_case import AttentionCase


def explain(lengths=(300, 300), head_size=80, dtype=torch.bfloat16, entries=0, fused=False, **options):
    q = torch.empty(sum(lengths), 2, head_size, dtype=dtype)
    offsets = torch.tensor([0, *lengths, *[0] * entries]).cumsum(0)
    if fused:
        table = torch.empty(len(q), head_size // 2)
        return vitops.explain(vitops.rotary_attention, q, q, q, table, table, offsets, **options)
    return vitops.explain(vitops.varlen_attention, q, q, q, offsets, **options)


@pytest.fixture
def full_gpu(gpu):
    gpu.install(2)
    gpu.install("aten")
    gpu.add_triton()
    return gpu


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"dtype": torch.float32}, "not torch.float32"),
        ({"head_size": 264}, "up to 256, not 264"),
        ({"entries": 148, "max_seqlen": 300}, "150 segments for 600 tokens"),
        ({"lengths": (64,) * 40}, "without max_seqlen"),
        ({"lengths": (64,) * 40, "max_seqlen": 0}, "without max_seqlen"),
    ],
)
def test_triton_gets_what_flash_kernels_serve_badly(full_gpu, call, reason):
    explanation = explain(**call)
    assert explanation.backend == "triton"
    assert reason in explanation.reasons["flash_attn"]
    assert reason in explanation.reasons["torch_flash"]


def test_flash_attn_comes_first(full_gpu, monkeypatch):
    assert explain().backend == "flash_attn"
    assert explain((64,) * 40, max_seqlen=64).backend == "flash_attn"
    monkeypatch.setattr(known_offsets, "is_on_host", lambda offsets, device: True)
    assert explain((64,) * 40).backend == "flash_attn"


def test_gpus_that_a_library_does_not_serve(full_gpu):
    full_gpu.become("sm_75")
    assert "sm_80 or later, or ROCm, not sm_75" in explain().reasons["flash_attn"]
    full_gpu.become("gfx942")
    assert explain().backend == "flash_attn"
    assert "ROCm" in explain().reasons["torch_flash"]


@pytest.mark.parametrize(
    ("architecture", "installed", "head_size", "expected"),
    [
        ("sm_80", (2, 3, 4), 80, 2),
        ("sm_89", (3, 4), 80, 3),
        ("sm_90", (2, 3, 4), 80, 3),
        ("sm_90", (2, 4), 80, 4),
        ("sm_100", (2, 3, 4), 80, 4),
        ("sm_100", (2, 3, 4), 160, 2),
        ("sm_120", (2, 3, 4), 80, 2),
        ("gfx942", (2, 3, 4), 80, 2),
        ("sm_100", (3,), 80, None),
    ],
)
def test_version_suits_the_gpu(gpu, architecture, installed, head_size, expected):
    gpu.become(architecture)
    kernels = {number: gpu.install(number) for number in installed}
    AttentionCase("version", (9,), head_size=head_size).check(None, torch.bfloat16)
    assert [number for number, kernel in kernels.items() if kernel.calls] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('undefined symbol: _ZN3c10')", "ImportError: undefined symbol: _ZN3c10"),
        ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
        ("import flash_attn_3_absent", "No module named 'flash_attn_3_absent'"),
        ("", "has no attribute '_flash_attn_forward'"),
        ("def _flash_attn_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, scale): ...", "has no parameter softmax_scale"),
        ("USE_TRITON_ROCM = True", "Triton build"),
    ],
)
def test_broken_flash_attn_is_skipped_with_its_reason(gpu, monkeypatch, tmp_path, source, reason):
    gpu.install("aten")
    (tmp_path / "flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["flash_attn_interface"]
    explanation = explain()
    assert explanation.backend == "torch_flash"
    assert reason in explanation.reasons["flash_attn"]
    assert "version 2 is not installed" in explanation.reasons["flash_attn"]
    assert reason in registry.why_unavailable(registry.find("flash_attn"))


def test_later_releases_of_version_3(gpu, monkeypatch):
    """They split the window in two, and their backward renames `causal`."""
    kernel = StrictKernel(-inf, reads_past_segments=True)

    def forward(q, k, v, k_new=None, out_=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
                max_seqlen_k=None, softmax_scale=None, causal=False, window_size_left=-1, window_size_right=-1):  # fmt: skip # noqa: E501
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return kernel.forward(q, k, v, *bounds, softmax_scale, causal, window_size_left, window_size_right)

    def backward(dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
                 max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
                 window_size_left=-1, window_size_right=-1, deterministic=False):  # fmt: skip
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        mask = is_causal, window_size_left, window_size_right
        kernel.backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), *bounds, softmax_scale, *mask)

    module = SimpleNamespace(__name__="later", _flash_attn_forward=forward, _flash_attn_backward=backward)
    monkeypatch.setitem(sys.modules, "flash_attn_3.flash_attn_interface", module)
    for mask in ({"causal": True}, {"window": (3, 1)}):
        AttentionCase("later", (20, 9), **mask).check("flash_attn", torch.bfloat16, backward=True)
    assert "version 3 is loaded" in registry.find("flash_attn").describe()
    assert "version 3 takes no softcap" in explain(softcap=2.0).reasons["flash_attn"]


def test_version_2_before_2_7_is_refused(gpu, monkeypatch):
    def forward(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size): ...

    module = SimpleNamespace(_flash_attn_varlen_forward=forward)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", module)
    assert "has no parameter window_size_left" in explain().reasons["flash_attn"]


@pytest.mark.filterwarnings("ignore:.*passing over 'absent'")
def test_measurement_outranks_priority_on_its_own_shape_alone(full_gpu, monkeypatch):
    ranking = ("absent", "triton", "torch_flash", "flash_attn")
    measured = tuning.Tuning({Shape("sm_90", "attention", "bfloat16", 80, "long"): ranking})
    monkeypatch.setattr(tuning, "current", lambda device: measured)
    assert explain().backend == "triton"
    assert "triton was measured to be faster" in explain().reasons["flash_attn"]
    with vitops.use_backend("torch_flash"):
        assert explain().backend == "torch_flash"
    for other in ({"head_size": 72}, {"dtype": torch.float16}, {"lengths": (65, 65)}, {"fused": True}):
        assert explain(**other).backend == "flash_attn"
    registry._unavailable["triton"] = "not installed"
    assert explain().backend == "torch_flash"
    full_gpu.become("sm_80")
    assert explain().backend == "flash_attn"
