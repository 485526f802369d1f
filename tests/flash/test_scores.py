"""A soft cap and ALiBi on the flash kernels: who gets such a call, and the traps of each."""

import sys
from dataclasses import replace
from math import inf
from types import ModuleType, SimpleNamespace

import pytest
import torch

import vitops
from tests.flash import libraries
from tests.flash.strict_kernel import StrictKernel
from vitops.kernels import known_offsets
from vitops.kernels.flash import scores
from vitops.testing import CASES
from vitops.testing._attention_case import AttentionCase

CAPPED = AttentionCase("capped", (20, 9), softcap=1.5)
SLOPED = AttentionCase("sloped", (20, 9), slopes="by segment")


def reason(case, backend="flash_attn"):
    return vitops.explain(torch.ops.vitops.varlen_attention, *case.arguments(torch.bfloat16)).reasons[backend]


@pytest.mark.parametrize(
    "case", [case for case in CASES if "softcap" in case.features and not case.lse_grad], ids=lambda case: case.name
)
def test_version_2_has_a_capped_backward_in_bfloat16(gpu, case, shared_oracle):
    gpu.install(2)
    (replace(case, lengths=(300, 140)) if case.large else case).check("flash_attn", torch.bfloat16, backward=True)


def test_version_2_would_underflow_in_float16(gpu, monkeypatch):
    gpu.install(2)
    case = AttentionCase("a usual cap", (2000,), heads=1, head_size=64, softcap=50.0)
    with pytest.raises(RuntimeError, match="version 2 underflows in float16"):
        case.check("flash_attn", torch.float16, backward=True)
    monkeypatch.setattr(scores, "why_unsuited", lambda number, call: None)
    with pytest.raises(AssertionError, match=r"grad_[qk]: .* error"):
        case.check("flash_attn", torch.float16, backward=True)


@pytest.mark.parametrize("library", [2, 3])
@pytest.mark.parametrize("scale", [-0.4, 0.0])
def test_the_sign_of_the_scale_passes_through_the_cap(gpu, library, scale):
    gpu.install(library)
    for backward in (False, True):
        replace(CAPPED, scale=scale).check("flash_attn", torch.bfloat16, backward=backward)


@pytest.mark.parametrize("left", [-1, 18, 19, 20, 25])
@pytest.mark.parametrize("keys", [None, (7, 20)])
def test_causal_alibi_gives_our_lse_and_takes_it(gpu, monkeypatch, left, keys):
    """The kernel takes a left side that reaches past the longest segment for an open one."""
    gpu.install(2)
    monkeypatch.setattr(known_offsets, "is_on_host", lambda offsets, device: True)
    case = replace(SLOPED, k_lengths=keys, window=(left, 0), heads=1)
    for backward in (False, True):
        case.check("flash_attn", torch.bfloat16, backward=backward)


@pytest.mark.parametrize(
    ("architecture", "installed", "case", "forward", "backward"),
    [
        ("sm_90", (2, 3, 4), CAPPED, 3, 3),
        ("sm_90", (2, 3, 4), SLOPED, 2, 2),
        ("sm_100", (2, 4), CAPPED, 4, 2),
        ("sm_100", (4, "aten"), CAPPED, 4, None),
        ("sm_90", (3, 4, "aten"), SLOPED, None, None),
        ("gfx942", (2,), CAPPED, None, None),
        ("gfx942", (2,), SLOPED, None, None),
        ("sm_80", (2,), replace(SLOPED, scale=2e-38), None, None),
        ("sm_80", (2,), replace(CAPPED, softcap=1e30), None, None),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_the_first_version_that_has_the_option_serves(gpu, architecture, installed, case, forward, backward):
    gpu.become(architecture)
    kernels = {each: gpu.install(each) for each in installed}
    case.check(None, torch.bfloat16, backward=True)
    served = [each for each, kernel in kernels.items() for _ in kernel.calls]
    assert sorted(served) == sorted(filter(None, (forward, backward)))


def test_pytorchs_kernel_has_neither(gpu):
    gpu.install("aten")
    assert reason(CAPPED, "torch_flash") == "takes no softcap"
    assert reason(SLOPED, "torch_flash") == "takes no alibi_slopes"


def test_a_build_of_version_3_without_the_cap(gpu, monkeypatch):
    config = SimpleNamespace(CONFIG={"build_flags": {"FLASHATTENTION_DISABLE_SOFTCAP": True}}, __spec__=None)
    monkeypatch.setitem(sys.modules, "flash_attn_config", config)
    gpu.install(3)
    assert "version 3 was built without a soft cap" in reason(CAPPED)


def test_a_release_of_version_4_with_the_wrong_formula(gpu):
    gpu.install(4)
    del sys.modules["flash_attn.cute.interface"].utils.create_softcap_scoremod_bwd
    assert "version 4 is a release whose soft cap has a wrong formula" in reason(CAPPED)


def test_the_hubs_copies(gpu, monkeypatch):
    (module,) = libraries.version_3(StrictKernel(-inf, reads_past_segments=True)).values()
    monkeypatch.setattr(module, "__name__", "_vllm_flash_attn3_1a2b3c.flash_attn_interface")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    (module,) = libraries.version_2(kernel := StrictKernel(inf, reads_past_segments=False)).values()
    monkeypatch.setitem(sys.modules, "_flash_attn2_1a2b3c.flash_attn_interface", module)
    for case in (CAPPED, SLOPED):
        case.check("flash_attn", torch.bfloat16)
    assert len(kernel.calls) == 2


@pytest.mark.parametrize("version", [3, 4])
def test_vllms_function_has_parameters_that_its_kernels_lack(gpu, monkeypatch, version):
    def varlen(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, softmax_scale=None, causal=False,
               window_size=None, softcap=0.0, alibi_slopes=None, return_softmax_lse=False, fa_version=2):  # fmt: skip
        assert alibi_slopes is None
        bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return StrictKernel(-inf, True).forward(q, k, v, *bounds, softmax_scale, causal, *window_size, softcap)

    module, utils = ModuleType("vllm.vllm_flash_attn.flash_attn_interface"), ModuleType("utils")
    module.flash_attn_varlen_func, module.is_fa_version_supported = varlen, version.__eq__
    utils.create_softcap_scoremod_bwd = None
    for name, each in (("vllm", module), (module.__name__, module), ("vllm.vllm_flash_attn.cute.utils", utils)):
        monkeypatch.setitem(sys.modules, name, each)
    assert f"version {version} takes no alibi_slopes" in reason(SLOPED)
    if version == 3:
        assert "some builds of which have no soft cap" in reason(CAPPED)
    else:
        CAPPED.check("flash_attn", torch.bfloat16)


@pytest.mark.parametrize("holder", [0, 1], ids=["q", "k"])
@pytest.mark.parametrize("library", [2, 3])
def test_an_overflow_that_the_cap_hides_shows_in_its_segments_gradients(gpu, library, holder):
    gpu.install(library)
    torch.manual_seed(0)
    inputs = list(torch.randn(3, 30, 2, 16, dtype=torch.bfloat16))
    inputs[holder][12, 1, 3] = inf
    with vitops.use_backend("flash_attn"):
        out = vitops.varlen_attention(*[x.requires_grad_() for x in inputs], torch.tensor([0, 10, 20, 30]), softcap=2.0)
    grads = torch.stack(torch.autograd.grad(out.sum(), inputs))
    assert out.isfinite().all()
    assert [bool(each.isfinite().all()) for each in grads.split(10, dim=1)] == [True, False, True]
