"""The checks that need a GPU. With none, they run on the CPU against stand-ins for streams and graphs."""

import pickle
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

import vitops
from tests.support.graphs import Graph
from vitops.cli.check import gpu, plan, steps, tasks, tower
from vitops.kernels import int8, reference
from vitops.kernels.choice import registry
from vitops.kernels.devices import cuda_generation

CPU = torch.device("cpu")
CHECKS = gpu.CHECKS | gpu.CHECKS_WITHOUT_WAITING | {"bad offsets": gpu.bad_offsets}


@pytest.fixture
def cuda(monkeypatch):
    """`torch.cuda`, with the real signatures and no GPU behind them."""
    stand_in = mock.Mock()
    state = {"sync": 0, "device": 1}
    behaviour = {
        "Stream": lambda *args: mock.Mock(spec=["synchronize"]),
        "stream": lambda stream: nullcontext(),
        "device": lambda device: nullcontext(),
        "synchronize": lambda device: None,
        "_sleep": lambda cycles: None,
        "CUDAGraph": Graph,
        "graph": lambda graph, stream: graph,
        "device_count": lambda: 2,
        "current_device": lambda: state["device"],
        "get_sync_debug_mode": lambda: state["sync"],
        "set_sync_debug_mode": lambda mode: state.update(sync=mode),
    }
    for name, effect in behaviour.items():
        setattr(stand_in, name, mock.create_autospec(getattr(torch.cuda, name), side_effect=effect))
    monkeypatch.setattr(gpu, "torch", mock.Mock(wraps=torch, cuda=stand_in, int32=torch.int32))
    monkeypatch.setattr(gpu.internals, "keep_gpu_busy", stand_in._sleep)
    # As on a GPU, the ops do not read the offsets back.
    monkeypatch.setattr("vitops.ops.attention.offsets_within", lambda *args: None)
    return state


def register(attention=reference.attention):
    def ignoring_bad_offsets(kernel):
        def run(call):
            call.cu_seqlens = call.cu_seqlens_k = call.cu_seqlens.clamp(0, len(call.q)).cummax(0).values
            return kernel(call)

        return run

    kernels = map(ignoring_bad_offsets, (attention, reference.attention_backward))
    vitops.register_backend("tested", **dict(zip(("attention", "attention_backward"), kernels, strict=True)))


@pytest.mark.parametrize("name", CHECKS)
def test_right_backend_passes(cuda, name):
    register()
    CHECKS[name]("tested", torch.bfloat16, CPU)
    assert cuda["sync"] == 0


def test_cudnn_is_replayed_in_a_graph(cuda, request):
    shapes = request.getfixturevalue("gpu").add_cudnn()
    gpu.graph_replay("cudnn", torch.bfloat16, CPU)
    assert len(shapes) >= 4 * 2 * 2  # four segments, plain and fused, in a warm-up and in the capture


@pytest.mark.parametrize("name", CHECKS)
def test_wrong_backend_fails(cuda, name):
    register(lambda call: [x * 1.05 for x in reference.attention(call)])
    with pytest.raises(AssertionError, match="out: largest error"):
        CHECKS[name]("tested", torch.bfloat16, CPU)


def test_graph_with_baked_offsets_fails(cuda, monkeypatch):
    register()
    monkeypatch.setattr(Graph, "bakes_offsets", True)
    with pytest.raises(AssertionError, match="out: largest error"):
        gpu.graph_replay("tested", torch.bfloat16, CPU)


def test_backend_that_waits_for_the_device_fails(cuda):
    def waiting(call):
        if cuda["sync"] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        return reference.attention(call)

    register(waiting)
    with pytest.raises(RuntimeError, match="synchronizing"):
        gpu.no_host_sync("tested", torch.bfloat16, CPU)
    assert cuda["sync"] == 0


def test_backend_that_changes_the_current_device_fails(cuda):
    register(lambda call: cuda.update(device=0) or reference.attention(call))
    with pytest.raises(AssertionError, match="changed the current device"):
        gpu.other_device("tested", torch.bfloat16, CPU)


def test_plan_for_a_gpu(monkeypatch):
    monkeypatch.setattr(plan, "_takes_a_case", lambda *args: True)
    device = torch.device("cuda", 0)

    def extras(name):
        planned = list(plan.for_backend(registry.find(name), [device], [torch.bfloat16]))
        return {task.name for task in pickle.loads(pickle.dumps(planned)) if task.group == "on a GPU"}

    assert extras("torch_flash") == {*CHECKS, "assertion on offsets"}
    assert "graph replay" in extras("cudnn")
    assert extras("sdpa") == set(gpu.CHECKS)
    default = pickle.loads(pickle.dumps(list(plan.for_default_choice(device, [torch.bfloat16]))))
    assert {"compiled tower", "graph buckets", "opcheck of rotary_attention_backward"} < {task.name for task in default}


def test_the_check_for_an_assertion(cuda, monkeypatch):
    register()
    with pytest.raises(AssertionError, match="gave no error"):
        gpu._expect_an_assertion("tested", torch.bfloat16, CPU)
    monkeypatch.setattr("vitops.kernels.dispatch.needs_a_check", lambda *args: True)
    gpu._expect_an_assertion("tested", torch.bfloat16, CPU)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("compiled tower", "attention"),
        ("compiled training", "attention_backward"),
        ("hand-written tower", "attention_backward"),
    ],
)
def test_tower_checks_see_a_wrong_kernel(monkeypatch, name, kernel):
    pytest.importorskip("transformers")
    real_compile = vitops.compile
    monkeypatch.setattr(vitops, "compile", partial(real_compile, backend="eager"))  # Inductor is slow
    tower.CHECKS[name](torch.bfloat16, CPU)
    vitops.register_backend("wrong", **{kernel: lambda call: [x * 1.2 for x in getattr(reference, kernel)(call)]})
    with pytest.raises(AssertionError, match="output" if kernel == "attention" else "gradients"):
        tower.CHECKS[name](torch.bfloat16, CPU)


@pytest.mark.parametrize(
    "name",
    ["hand-written tower", *(pytest.param(f"compiled {x}", marks=pytest.mark.slow) for x in ("tower", "training"))],
)
def test_tower_checks_pass_under_inductor(name):
    tower.CHECKS[name](torch.bfloat16, CPU)


@pytest.mark.filterwarnings("ignore:vitops")
def test_a_tower_that_cannot_be_compiled_fails(monkeypatch):
    monkeypatch.setattr("vitops._internals.torch.inductor", lambda *args, **keywords: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        tower.compiled_tower(torch.bfloat16, CPU)


def test_step_checks_see_a_wrong_kernel(monkeypatch):
    register(lambda call: [x * 1.05 for x in reference.attention(call)])
    with pytest.raises(AssertionError, match="out: largest error"):
        steps.cached_attention("tested", torch.bfloat16, CPU)
    monkeypatch.setattr(vitops, "linear", lambda *args: torch.nn.functional.linear(*args) * 1.05)
    monkeypatch.setattr("vitops.kernels.cpu.int8.linear", lambda operands: int8.linear(operands) * 1.05)
    for check in steps.PRODUCTS.values():
        with pytest.raises(AssertionError, match="out"):
            check(torch.bfloat16, CPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_the_real_gpu():
    device = torch.device("cuda", 0)
    available = [backend for backend in registry.backends() if not registry.why_unavailable(backend)]
    planned = [task for backend in available for task in plan.for_backend(backend, [device], [torch.bfloat16])]
    planned += plan.for_default_choice(device, [torch.bfloat16])
    outcomes = list(
        tasks.run_all(
            [task for task in planned if task.group in ("on a GPU", "as in a tower", "a step", "opcheck")], jobs=1
        )
    )
    assert [(each.task.backend, each.task.name, each.reason) for each in outcomes if each.status == "failed"] == []
    # A backend that is available, and declines everything, is broken. cuDNN alone does not suit every GPU.
    expected = {each.name for each in available} - {"cpu"} - ({"cudnn"} if cuda_generation(device) < 9 else set())
    assert {each.task.backend for each in outcomes if each.status == "passed"} >= expected | {"default"}
