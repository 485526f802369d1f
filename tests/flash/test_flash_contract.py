"""The flash backends' results, through strict stand-ins for their kernels."""

from itertools import accumulate
from math import inf, nan

import pytest
import torch

import vitops
from vitops.kernels import known_offsets
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.choice import registry
from vitops.kernels.choice.registry import BackendDeclinedError
from vitops.testing import CASES
from vitops.testing._attention_case import AttentionCase

LIBRARIES = ["aten", 2, 3, 4]
ATTENTION_CASES = [case for case in CASES if isinstance(case, AttentionCase)]
MANY = (20, 150, 0, *[17] * 20)  # enough segments for the hint to be used


def backend_of(library):
    return "torch_flash" if library == "aten" else "flash_attn"


def must_decline(case, library, dtype, backward):
    head_size = case.head_size + sum(getattr(case, "grid", ()))  # A grid's tables join the heads.
    too_wide = max(head_size, case.v_size or 0) > (128 if library == 4 else 256)
    lacks_cap = backward and (library == 4 or (library, dtype) == (2, torch.float16))
    lacks = (case.slopes and library != 2) or (case.softcap and lacks_cap)
    return too_wide or lacks or len(case.lengths) > 65_535 or (backward and case.lse_grad)


def check_both_ways(case, library):
    for backward in (False, True):
        case.check(backend_of(library), torch.bfloat16, backward=backward)


@pytest.mark.parametrize("case", ATTENTION_CASES, ids=lambda case: case.name)
@pytest.mark.parametrize(
    ("library", "dtype"),
    [("aten", torch.bfloat16), (2, torch.float16), (3, torch.bfloat16), (4, torch.float16)],
    ids=str,
)
def test_conformance(gpu, library, dtype, case, shared_oracle):
    if case.large and library != "aten":
        pytest.skip("once is enough for a large case")
    gpu.install(library)
    for backward in (False, True):
        if must_decline(case, library, dtype, backward) and not case.lacking_in(backend_of(library)):
            with pytest.raises(BackendDeclinedError):
                case.check(backend_of(library), dtype, backward=backward)
        else:
            case.check(backend_of(library), dtype, backward=backward)


@pytest.mark.parametrize(
    "case",
    [
        AttentionCase("open right side, few keys", (100, 7), (5, 3), window=(2, -1), tail=1),
        AttentionCase("right side past the keys", (100, 7), (5, 3), window=(-1, 20)),
        AttentionCase("one token, grouped", (1, 0, 1), heads=4, k_heads=1, tail=2),
        AttentionCase("no tail", MANY, max_seqlen=4),
    ],
    ids=lambda case: case.name,
)
def test_offsets_on_the_host_give_the_exact_bound(gpu, monkeypatch, case):
    kernel = gpu.install("aten")
    monkeypatch.setattr(known_offsets, "is_on_host", lambda offsets, device: True)
    check_both_ways(case, "aten")
    assert kernel.calls[0]["longest"] == max(2, *case.lengths)


@pytest.mark.parametrize(("hint", "bound"), [(150, 150), (200, 200), (None, 510), (0, 510), (-1, 510), (10**12, 510)])
def test_hint_bounds_the_grid_where_it_is_usable(gpu, hint, bound):
    kernel = gpu.install("aten")
    check_both_ways(AttentionCase("hint", MANY, max_seqlen=hint), "aten")
    assert {call["longest"] for call in kernel.calls} == {bound}


def test_hint_that_is_too_small_is_an_error_or_harmless(gpu):
    gpu.install("aten")
    with pytest.raises(RuntimeError, match="max_seqlen is less than the longest segment"):
        AttentionCase("many segments", MANY, max_seqlen=149).check("torch_flash", torch.bfloat16)
    check_both_ways(AttentionCase("few segments", (150, 3), max_seqlen=4), "aten")
    check_both_ways(AttentionCase("longer keys", (2,) * len(MANY), MANY, max_seqlen=2), "aten")


@pytest.mark.parametrize("separate_keys", [False, True])
@pytest.mark.parametrize(
    "garbage", [[0, 8, 16], [0, 6, 3, 8], [0, -1, 8], [3, 5], [-(2**40), 2**32 + 1, 2**31], [9, 9, 0]], ids=str
)
def test_garbage_offsets_on_the_device_stay_in_bounds(gpu, garbage, separate_keys):
    kernel = gpu.install("aten")  # which asserts that they do
    q, offsets = torch.randn(8, 2, 16, dtype=torch.bfloat16), torch.tensor(garbage)
    fields = q, q, q, offsets, offsets.flip(0) if separate_keys else offsets, None, 0.25, (-1, 0)
    backend = registry.find("torch_flash")
    out, lse = backend.attention(AttentionCall(*fields))
    backend.attention_backward(AttentionBackwardCall(*fields, out, lse, q, None))
    assert len(kernel.calls) == 2


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("holder", ["q", "k", "v", "grad_out"])
@pytest.mark.parametrize("library", ["aten", 3])
def test_a_bad_value_shows_in_its_own_segment_alone(gpu, library, holder, value):
    gpu.install(library)
    torch.manual_seed(0)
    tensors = {name: torch.randn(30, 2, 16, dtype=torch.float16) for name in ("q", "k", "v", "grad_out")}
    tensors["q"].abs_(), tensors["k"].abs_()  # so that an infinite score is a positive one
    tensors[holder][12, 1, 3] = value
    *inputs, grad_out = tensors.values()
    with vitops.use_backend(backend_of(library)):
        out = vitops.varlen_attention(*[x.requires_grad_() for x in inputs], torch.tensor([0, 10, 20, 30]))
    grads = torch.autograd.grad(out, inputs, grad_out)
    for result in (out, *grads):
        assert result[:10].isfinite().all()
        assert result[20:].isfinite().all()
        assert result[:, 0].isfinite().all()
    # Loss scaling finds an overflow by looking for it in the gradients.
    assert out.isfinite().all() == (holder == "grad_out")
    assert not grads[0].isfinite().all()
    assert not grads[1].isfinite().all()


@pytest.mark.parametrize("scale", [1e-60, -1e-60])
def test_scale_that_is_zero_in_float32_gives_the_mean_of_the_values(gpu, scale):
    gpu.install("aten")
    q, k, v = torch.randn(3, 4, 2, 16, dtype=torch.float16)
    with vitops.use_backend("torch_flash"):
        out = vitops.varlen_attention(q, k, v, torch.tensor([0, 4]), scale=scale)
    torch.testing.assert_close(out, v.double().mean(0).expand_as(v).half())


def test_huge_finite_tail_does_not_overflow_into_the_gradients(gpu):
    gpu.install(3)
    q, k, v, grad_out = torch.randn(4, 16, 2, 16, dtype=torch.bfloat16)
    for x in (q, k, v, grad_out):
        x[11:] = 3e38
    with vitops.use_backend("flash_attn"):
        out = vitops.varlen_attention(*[x.requires_grad_() for x in (q, k, v)], torch.tensor([0, 5, 11]))
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out, (q, k, v), grad_out)))


@pytest.mark.parametrize(("architecture", "in_place"), [("sm_80", True), ("gfx942", False)])
def test_packed_qkv_is_read_in_place_except_on_rocm(gpu, architecture, in_place):
    gpu.become(architecture)
    kernel = gpu.install(2)
    q, k, v = torch.randn(20, 3, 2, 72, dtype=torch.bfloat16).unbind(1)
    with vitops.use_backend("flash_attn"):
        vitops.varlen_attention(q, k, v, torch.tensor([0, 20]))
    seen = kernel.calls[0]["q"]
    assert (seen.data_ptr() == q.data_ptr(), seen.is_contiguous()) == (in_place, not in_place)


def test_deterministic_mode_reaches_the_kernel(gpu):
    kernel = gpu.install(2)
    q = torch.randn(20, 2, 16, dtype=torch.bfloat16, requires_grad=True)
    for mode in (True, False):
        torch.use_deterministic_algorithms(mode)
        vitops.varlen_attention(q, q, q, torch.tensor([0, 20])).sum().backward()
        assert kernel.deterministic == mode


def test_any_backend_can_continue_from_flash_results(gpu):
    """The default's backward declines a gradient of lse, so another backend works from the flash `out` and `lse`."""
    kernel = gpu.install("aten")
    case = AttentionCase("mixed", (9, 70, 6), (75, 20, 0), causal=True, tail=2, lse_grad=True)
    case.check(None, torch.bfloat16, backward=True)
    assert len(kernel.calls) == 1


def test_lse_in_another_layout_is_an_error(gpu):
    kernel = gpu.install("aten")
    kernel.forward = lambda q, *rest: (q.clone(), torch.zeros(1, 2, len(q)))
    with pytest.raises(RuntimeError, match=r"lse of shape \[1, 2, 9\]"):
        AttentionCase("batched lse", (9,)).check("torch_flash", torch.bfloat16)


def test_segment_limit_is_exact(gpu):
    gpu.install("aten")
    q = torch.randn(4, 1, 8, dtype=torch.bfloat16)
    with vitops.use_backend("torch_flash"):
        for count, backend in ((65_535, "torch_flash"), (65_536, None)):
            offsets = torch.tensor([0, *accumulate([4] + [0] * (count - 1))])
            assert vitops.explain(vitops.varlen_attention, q, q, q, offsets).backend == backend
