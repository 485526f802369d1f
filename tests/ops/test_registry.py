import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vitops
from tests.support.packs import assert_right, pack, tables
from vitops.kernels import reference
from vitops.kernels.choice import registry
from vitops.testing import CASES
from vitops.testing import _oracle as oracle

pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.fixture
def calls():
    """Registers "spy", which serves only when forced, and lists the kernels that it runs."""
    seen = []

    def spying(kernel):
        return lambda call: seen.append(call.kernel) or kernel(call)

    vitops.register_backend(
        "spy",
        attention=spying(reference.attention),
        attention_backward=spying(reference.attention_backward),
        declines=lambda call: "no windows" if call.window != (-1, -1) else None,
        priority=-1,
    )
    return seen


def test_forcing_lasts_for_the_block(calls):
    with vitops.use_backend("spy"):
        with vitops.use_backend("reference"):
            vitops.varlen_attention(*pack())
        assert calls == []
        vitops.varlen_attention(*pack())
    vitops.varlen_attention(*pack())
    assert calls == ["attention"]


def test_other_ops_use_the_default_and_the_fused_op_is_composed(calls):
    q, k, v, offsets = pack()
    with vitops.use_backend("spy"):
        out = vitops.rotary_attention(q, k, v, *tables(), offsets)
    assert calls == ["attention"]
    assert_right(out, oracle.rotary(q, *tables(), False), oracle.rotary(k, *tables(), False), v)


def test_a_forced_backend_that_declines_raises():
    vitops.register_backend("picky", attention=reference.attention, declines=lambda call: "not today")
    with vitops.use_backend("picky"):
        with pytest.raises(RuntimeError, match="backend 'picky' declines this call: not today"):
            vitops.varlen_attention(*pack())
        assert vitops.explain(vitops.varlen_attention, *pack()).backend is None


def test_forcing_is_per_thread(calls):
    with vitops.use_backend("spy"), ThreadPoolExecutor(1) as pool:
        pool.submit(vitops.varlen_attention, *pack()).result()
    assert calls == []


def test_backward_follows_the_forward_to_another_thread(calls):
    q, k, v, offsets = pack()
    with vitops.use_backend("spy"):
        out = vitops.varlen_attention(q.clone().requires_grad_(), k, v, offsets)
    thread = threading.Thread(target=out.sum().backward)
    thread.start()
    thread.join()
    assert calls == ["attention", "attention_backward"]


def test_a_new_backend_comes_first_and_gets_a_backward():
    vitops.register_backend("new", attention=reference.attention)
    assert vitops.explain(vitops.varlen_attention, *pack()).backend == "new"
    CASES[0].check("new", torch.float32, backward=True)


def test_explain_gives_a_reason_for_every_other_backend(calls):
    def broken():
        raise OSError("libvendor.so is missing")

    vitops.register_backend("broken", attention=reference.attention, unavailable=broken)
    vitops.register_backend("turner", rotary=reference.rotary)
    explanation = vitops.explain(vitops.varlen_attention, *pack(dtype=torch.float64), window=(1, 1))
    assert explanation.backend == "sdpa"
    assert {*explanation.reasons, "sdpa"} == set(registry._backends)
    assert explanation.reasons["broken"] == "OSError: libvendor.so is missing"
    assert explanation.reasons["turner"] == "has no attention kernel"
    assert explanation.reasons["spy"] == "no windows"
    assert "reference: could run it, but sdpa comes first" in str(explanation)
    assert vitops.explain(torch.ops.vitops.rotary, pack()[0], *tables()).backend == "turner"
    assert calls == []


def test_explain_needs_a_kernel_call():
    with pytest.raises(ValueError, match="reached no vitops kernel"):
        vitops.explain(torch.ones, 3)
    with pytest.raises(TypeError, match="explain takes a function first"):
        vitops.explain(*pack())


def test_a_failing_kernel_gets_no_second_try():
    vitops.register_backend("crashes", attention=lambda call: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        vitops.varlen_attention(*pack())


def test_results_must_match_the_fake():
    def transposed_lse(call):
        out, lse = reference.attention(call)
        return out, lse.T

    vitops.register_backend("sloppy", attention=transposed_lse)
    with pytest.raises(RuntimeError, match=r"backend 'sloppy': attention must return .*\[2, 8\].*got .*\[8, 2\]"):
        vitops.varlen_attention(*pack())


def test_an_unavailable_backend_is_not_asked_about_calls():
    vitops.register_backend(
        "away", attention=reference.attention, unavailable=lambda: "no chip", declines=lambda _: 1 / 0
    )
    assert vitops.explain(vitops.varlen_attention, *pack()).reasons["away"] == "no chip"


def test_a_result_never_shares_an_inputs_memory():
    vitops.register_backend("lazy", attention=lambda call: call.v)
    q, _, _, offsets = pack((1, 1))
    v = q.contiguous()
    assert vitops.varlen_attention(q, q, v, offsets).data_ptr() != v.data_ptr()


def test_bad_names_and_registrations():
    with (
        pytest.raises(ValueError, match=r"unknown backend 'cuda'; the backends are .*sdpa"),
        vitops.use_backend("cuda"),
    ):
        pass
    with pytest.raises(ValueError, match="'sdpa' is already registered"):
        vitops.register_backend("sdpa", attention=reference.attention)
    with pytest.raises(ValueError, match="needs a kernel"):
        vitops.register_backend("idle")


def scaled(factor):
    return lambda call: (reference.attention(call)[0] * factor, reference.attention(call)[1])


def leaves_the_tail_unwritten(call):
    out, lse = reference.attention(call)
    end = call.cu_seqlens[-1]
    return torch.cat([out[:end], torch.empty_like(out[end:])]), lse


def writes_to_q(call):
    results = reference.attention(call)
    call.q.zero_()
    return results


@pytest.mark.parametrize(
    ("kernel", "finding"),
    [
        (scaled(1 + 1e-5), "over four times"),
        (leaves_the_tail_unwritten, "past the last offset"),
        (writes_to_q, "written to"),
    ],
)
def test_the_conformance_cases_catch_faults(kernel, finding):
    vitops.register_backend("faulty", attention=kernel)
    with pytest.raises(AssertionError, match=finding):
        next(case for case in CASES if case.name == "tail").check("faulty", torch.float32)
