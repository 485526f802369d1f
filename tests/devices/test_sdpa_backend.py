"""The `sdpa` backend off the CPU, and a patched model where the op has nothing better."""

from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
from torch._subclasses import FakeTensorMode

import vitops
from tests.support.towers import assert_near, every_family, gradients, loss_of, make_inputs, run, stock_and_copy
from tests.support.work import Counting, Work
from vitops.integrations.attention import segments
from vitops.integrations.attention.segments import segment_attention
from vitops.kernels import dispatch, sdpa
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall
from vitops.kernels.choice import registry
from vitops.kernels.known_offsets import known_offsets
from vitops.testing import CASES
from vitops.testing import _oracle as oracle

CPU = torch.device("cpu")
GPU = "cuda" if torch.__version__ >= "2.11" else "meta"  # Before, to index even a fake tensor takes a driver.


def fake_call(lengths, dtype=torch.float16):
    offsets = known_offsets([0, *accumulate(lengths)], CPU)
    with FakeTensorMode() as mode:
        q, k, v = torch.empty(sum(lengths), 3, 16, 80, dtype=dtype, device=GPU).unbind(1)
    return mode, (q, k, v, offsets, offsets, None, 0.1, (-1, -1))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize(("architecture", "dtype"), [("sm_70", torch.float16), ("sm_75", torch.float32)])
@pytest.mark.parametrize(("lengths", "runs"), [((8192,), 1), ((64,) * 128, 1), ((2304, 2304, 64, 30, 30), 3)])
def test_one_fused_call_for_each_run(gpu, architecture, dtype, lengths, runs):
    gpu.become(architecture)
    mode, fields = fake_call(lengths, dtype)
    q = fields[0]
    with mode, Counting(q.device, Work()) as forward:
        out, lse = sdpa.attention(AttentionCall(*fields))
    with mode, Counting(q.device, Work()) as backward:
        grads = sdpa.attention_backward(AttentionBackwardCall(*fields, out, lse, out, None))
    assert [x.shape for x in (out, lse, *grads)] == [q.shape, (16, len(q)), q.shape, q.shape, q.shape]
    for work in (forward.work, backward.work):
        assert sum("efficient_attention" in name for name in work.kernels) == runs
        assert work.written <= 8 * q.numel() * q.itemsize
        assert not work.waits


@pytest.mark.parametrize("architecture", ["mps", "xpu", "gfx906"])
def test_with_no_kernel_for_lse_sdpa_still_gets_a_whole_segment(gpu, monkeypatch, architecture):
    gpu.become(architecture)
    shapes = []
    monkeypatch.setattr(sdpa, "SDPA", lambda q, *rest, scale: shapes.append(q.shape) or q)
    q, offsets = torch.empty(8192, 16, 80, device="meta"), known_offsets([0, 8192], CPU)
    monkeypatch.setattr(sdpa.reference, "log_sum_exp", lambda call: q[..., 0].T)
    sdpa.attention(AttentionCall(q, q, q, offsets, offsets, None, 0.1, (-1, -1)))
    assert shapes == [(1, 16, 8192, 80)]


@pytest.mark.parametrize(
    "case", [case for case in CASES if "attention" in case.op and not case.large][::3], ids=lambda case: case.name
)
def test_with_no_kernel_for_lse_it_stays_right(gpu, case):
    gpu.become("mps")
    case.check("sdpa", torch.float32)
    assert not gpu.efficient_calls


@pytest.fixture
def apple(gpu, monkeypatch):
    gpu.become("mps")

    def choose(call):
        assert registry.is_steered(), "an op was called"  # `patch` proves its plan on a backend that it forces.
        return registry.choose(call)

    monkeypatch.setattr(dispatch, "choose", choose)


@pytest.mark.parametrize("name", every_family())
@pytest.mark.parametrize("compiled", [False, True])
def test_a_patched_model_calls_sdpa_and_not_the_op(apple, name, compiled):
    stock, tower = stock_and_copy(name)
    vitops.compile(tower, backend="aot_eager") if compiled else vitops.patch(tower)
    for index, grid in enumerate([[(1, 9, 2), (2, 2, 6)], [(1, 3, 2), (1, 6, 5), (1, 2, 2)]]):
        inputs = make_inputs(stock, grid)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_near(gradients(tower, inputs), gradients(stock, inputs), 2e-5)


@pytest.mark.parametrize(("architecture", "batch", "calls"), [("mps", 13, 1), ("mps", 1, 13), ("sm_75", 1, 1)])
def test_segments_share_a_call_unless_that_stores_more_than_stock(gpu, monkeypatch, architecture, batch, calls):
    gpu.become(architecture)
    shapes = []
    monkeypatch.setattr(segments, "SDPA", lambda q, k, v, **options: shapes.append(q.shape) or q)
    q = torch.empty(13 * 1024, 12, 8)
    segment_attention(q, q, q, torch.arange(14) * 1024, None, None, False, batch=batch)
    assert shapes == [(13 // calls, 12, 1024, 8)] * calls


@pytest.mark.parametrize("architecture", ["mps", "sm_75"])
def test_a_checkpoint_is_recomputed_after_use_backend_has_ended(gpu, architecture):
    gpu.become(architecture)
    stock, tower = stock_and_copy()
    vitops.patch(tower).train().gradient_checkpointing_enable({"use_reentrant": False})
    with vitops.use_backend("reference"):
        loss = loss_of(run(tower, make_inputs(stock)))
    loss.backward()
    loss_of(run(stock, make_inputs(stock))).backward()
    assert_near(*({name: x.grad for name, x in each.named_parameters()} for each in (tower, stock)), 2e-5)


def test_a_graph_follows_use_backend(gpu, monkeypatch):
    gpu.become("mps")
    tower, chosen = vitops.compile(stock_and_copy()[1], backend="aot_eager"), []
    monkeypatch.setattr(dispatch, "choose", lambda call: chosen.append(call.kernel) or registry.choose(call))
    for is_forced in (True, False, True):
        chosen.clear()
        with vitops.use_backend("reference") if is_forced else nullcontext(), torch.no_grad():
            run(tower, make_inputs(tower))
        assert chosen.count("attention") == 2 * is_forced


def test_an_exported_program_names_the_public_op(gpu):
    gpu.become("mps")
    stock, tower = stock_and_copy()
    program = vitops.export(tower)
    assert "segment_attention" not in program.graph_module.code
    assert_near(program.module()(*make_inputs(stock)), dict(run(stock, make_inputs(stock))))


def test_a_plugin_still_gets_the_calls(gpu):
    gpu.become("npu")
    calls = []
    vitops.register_backend("vendor", attention=lambda call: calls.append(call) or sdpa.attention(call))
    tower = vitops.patch(stock_and_copy()[1])
    run(tower, make_inputs(tower))
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("lengths", "key_lengths", "tail", "causal"),
    [
        ((5, 5, 0, 3), None, 0, False),
        ((5, 5, 0, 3), None, 2, True),
        ((4, 4, 0, 2), (3, 0, 2, 6), 1, False),
        ((7,), None, 0, False),
        ((0,), None, 3, False),
        ((0,), None, 0, False),
    ],
)
def test_segments_on_sdpa(apple, lengths, key_lengths, tail, causal):
    generator, keys = torch.Generator().manual_seed(0), key_lengths or lengths
    shapes = (sum(lengths) + tail, 4, 8), (sum(keys) + tail, 2, 8), (sum(keys) + tail, 2, 6)
    q, k, v = (torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for shape in shapes)
    offsets = [each and torch.tensor([0, *accumulate(each)]) for each in (lengths, key_lengths)]
    out = segment_attention(q, k, v, *offsets, 0.3, causal)
    torch.testing.assert_close(out, oracle.attention(q, k, v, lengths, keys, 0.3, causal=causal)[0])
    if len(q):
        torch.library.opcheck(torch.ops.vitops.segment_attention.default, (q, k, v, *offsets, 0.3, causal, 1))
