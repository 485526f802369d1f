"""Which calls the backend takes, and what it does around a launch."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.fresh import output_of
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall, RotaryCall
from vitops.kernels.choice import registry
from vitops.kernels.triton import attention, attention_backward, launch, rotary
from vitops.kernels.triton.interpreter import is_interpreted
from vitops.testing import CASES
from vitops.testing._attention_case import AttentionCase

interpreted = pytest.mark.skipif(not is_interpreted(), reason="needs TRITON_INTERPRET=1")
BY_NAME = {case.name: case for case in CASES}


def call_on(device, dtype=torch.float16, shape=(8, 2, 16), offsets_device=None):
    q = torch.empty(1, dtype=dtype, device=device).expand(shape)
    offsets = torch.zeros(3, dtype=torch.int32, device=offsets_device or device)
    return AttentionCall(q, q, q, offsets, offsets, None, 1.0, (-1, -1))


def test_a_plain_cpu_call_does_not_import_triton():
    code = (
        "import sys, torch, vitops; x = torch.ones(4, 1, 8); t = torch.ones(4, 4);"
        "vitops.rotary_attention(x, x, x, t, t, torch.tensor([0, 4])); assert 'triton' not in sys.modules"
    )
    output_of(code, TRITON_INTERPRET=None)


@interpreted
def test_the_interpreter_serves_only_when_forced(repairs, monkeypatch):
    backend, call = registry.find("triton"), call_on("cpu")
    assert registry.why_unable(backend, call) is None
    monkeypatch.delenv("TRITON_INTERPRET")  # too late: the kernels are already defined
    assert registry.why_not_default(backend, call) == "Triton's interpreter is for tests"
    assert backend.describe().endswith(", interpreted")


@interpreted
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("tail", torch.bfloat16),
        ("rotary", torch.bfloat16),
        ("rotary, bfloat16 tables", torch.float32),
        ("fused, bfloat16 tables", torch.float16),
    ],
    ids=str,
)
def test_the_unrepaired_interpreter_declines_bfloat16(name, dtype):
    with pytest.raises(RuntimeError, match="computes bfloat16 wrongly"):
        BY_NAME[name].check("triton", dtype)


@interpreted
def test_the_unrepaired_interpreter_is_right_in_float16_or_says_that_it_cannot_loop():
    BY_NAME["rotary, one token"].check("triton", torch.float16)
    case = AttentionCase("short and long", (5, 66), heads=1)
    if reason := registry.why_unable(registry.find("triton"), call_on("cpu")):
        assert "cannot run a loop" in reason
    else:
        case.check("triton", torch.float16)


@pytest.mark.parametrize(
    ("options", "chip", "reason"),
    [
        ({}, "sm_80", None),
        ({"offsets_device": "cpu"}, "sm_90", None),
        ({"device": "cpu"}, "sm_90", "or ROCm, not cpu"),
        ({}, "sm_75", "sm_80 or later, or ROCm, not sm_75"),
        ({"dtype": torch.float64}, "sm_90", "has no float64 attention"),
        ({"shape": (8, 2, 257)}, "sm_90", "takes head sizes up to 256, got 257"),
        ({"shape": (2**28 + 1, 2, 8)}, "sm_90", "as many tokens times heads, got 536870914"),
    ],
)
def test_what_it_declines(monkeypatch, options, chip, reason):
    monkeypatch.setattr("vitops.kernels.triton.interpreter.is_interpreted", lambda: False)
    monkeypatch.setattr("vitops.kernels.devices.architecture", lambda device: chip if device.type == "cuda" else "cpu")
    monkeypatch.setattr("vitops.kernels.triton.proof.why_failed", lambda call, kernel: None)
    with FakeTensorMode():
        found = registry.find("triton").declines(call_on(**{"device": "cuda", **options}))
    assert found is None if reason is None else reason in found


@interpreted
def test_every_launch_is_on_the_inputs_gpu_and_reads_no_value_on_the_host(monkeypatch):
    """Fake tensors have no values, so a launcher that waited for one would raise."""
    current, launches = [0], []

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def record(each):
        tensors = [x.data if isinstance(x, tuple) and hasattr(x, "data") else x for x in each.arguments]
        launches.append((current[-1], {str(x.device) for x in tensors if isinstance(x, torch.Tensor)}))

    with FakeTensorMode():
        q, table, lse = (torch.empty(shape, device="cuda:1") for shape in [(8, 2, 16), (8, 8), (2, 8)])
        fields = q, q, q, torch.empty(3, dtype=torch.int32), torch.empty(3, dtype=torch.int64), None, 1.0, (-1, -1)
        monkeypatch.setattr(torch.cuda, "device", device)
        monkeypatch.setattr(launch, "start", record)
        monkeypatch.setattr(launch.tuning, "current", lambda device: launch.tuning.Tuning())
        attention.run(RotaryAttentionCall(*fields, table, table, False))
        attention_backward.run(AttentionBackwardCall(*fields, q, lse, q, lse))
        rotary.run(RotaryCall((q.unsqueeze(0), q.unsqueeze(0)), table.unsqueeze(0), table.unsqueeze(0), False, False))
    assert launches == [(1, {"cuda:1"})] * 5
    assert current == [0]
