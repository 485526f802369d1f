"""What a patched tower gets on each GPU, with each set of packages, and what that costs beside the kernel."""

import sys
from itertools import accumulate
from types import ModuleType

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import vitops
from tests.flash import libraries
from tests.flash.strict_kernel import StrictKernel
from tests.support.towers import assert_near, gradients, make_inputs, stock_and_copy
from vitops.cli.check import tower_calls
from vitops.kernels import reference
from vitops.kernels.calls import AttentionBackwardCall, RotaryAttentionCall
from vitops.kernels.choice import registry, tuning
from vitops.kernels.choice.tuning_format import Shape
from vitops.kernels.flash import flash_attn
from vitops.kernels.known_offsets import known, known_offsets
from vitops.testing._attention_case import AttentionCase

CPU = torch.device("cpu")


def chosen(offsets, backward=False):
    """On fake GPU tensors, which would raise if the choice read one."""
    with FakeTensorMode():
        q, table = (torch.empty(offsets[-1], *rest, dtype=torch.bfloat16, device="cuda") for rest in [(16, 80), (40,)])
        given = torch.empty(len(offsets), dtype=torch.int32, device="cuda")
    vars(given).update(vars(known_offsets(offsets, CPU)))
    fields = q, q, q, given, given, known(given).longest, 0.1, (-1, -1)
    call = (
        AttentionBackwardCall(*fields, q, q, q, None) if backward else RotaryAttentionCall(*fields, table, table, False)
    )
    return registry.choose(call).name


@pytest.mark.parametrize(
    ("architecture", "installed", "page", "backward"),
    [
        ("sm_75", (), "sdpa", "sdpa"),
        ("sm_80", (), "torch_flash", "torch_flash"),
        ("sm_80", (2,), "flash_attn", "flash_attn"),
        ("sm_89", (4,), "torch_flash", "torch_flash"),
        ("sm_90", (), "torch_flash", "torch_flash"),
        ("sm_90", (2,), "flash_attn", "flash_attn"),
        ("sm_90", (2, 3), "flash_attn", "flash_attn"),
        ("sm_100", (3,), "torch_flash", "torch_flash"),
        ("sm_100", (4,), "flash_attn", "flash_attn"),
        ("sm_120", (2,), "flash_attn", "flash_attn"),
        ("gfx942", (), "triton", "triton"),
        ("gfx942", (2,), "flash_attn", "flash_attn"),
    ],
)
def test_the_choice(gpu, monkeypatch, architecture, installed, page, backward):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, size: torch.empty(size))  # with no driver
    gpu.become(architecture)
    gpu.add_cudnn()
    for library in ("aten", *installed):
        gpu.install(library)
    if architecture != "sm_75":
        gpu.add_triton()
    assert (chosen([0, 7956]), chosen([0, 7956], backward=True)) == (page, backward)
    assert chosen(list(range(0, 7937, 64))) == ("sdpa" if architecture == "sm_75" else "triton")


@pytest.mark.parametrize("name", tower_calls.LENGTHS)
def test_every_backend(each_backend, name):
    tower_calls.check(name, each_backend.name, torch.bfloat16, torch.device(each_backend.device))


def test_cudnn_gets_equal_segments_as_one_batch(gpu):
    shapes = gpu.add_cudnn()
    tower_calls.check("images", "cudnn", torch.bfloat16, CPU)
    assert shapes[:2] == [(2, 2, 136, 80), (1, 2, 20, 80)]


def calls_to_cudnn(shapes, lengths, count):
    """Among `count` calls, which share their offsets by fours, as a tower's layers do."""
    q, before = torch.zeros(sum(lengths), 1, 8, dtype=torch.bfloat16), len(shapes)
    for index in range(count):
        if index % 4 == 0:
            offsets = known_offsets([0, *accumulate(lengths)], CPU)
        vitops.varlen_attention(q, q, q, offsets)
    return len(shapes) - before


def test_cudnn_never_takes_over_in_the_middle_of_a_run(gpu):
    shapes = gpu.add_cudnn()
    gpu.install("aten")
    assert calls_to_cudnn(shapes, [300], 140) == 0
    with vitops.use_backend("cudnn"):
        assert calls_to_cudnn(shapes, [310], 1) == 1


def test_cudnn_declines_where_sdpa_kernel_leaves_no_kernel(gpu):
    shapes, kernel = gpu.add_cudnn(), gpu.install("aten")
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert (calls_to_cudnn(shapes, [300], 1), len(kernel.calls)) == (0, 1)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min, -1e30, -3e20, -1e12])
def test_a_bias_that_hides_a_whole_tile_gives_no_nan(gpu, hidden):
    gpu.install("aten")
    q, k, v = torch.randn(3, 300, 1, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    rows, columns = torch.zeros(300, 1, 3).bfloat16(), torch.zeros(300, 1, 100).bfloat16()
    rows[:, :, 2], columns[::2, :, 50:] = hidden, hidden
    out = vitops.grid_bias_attention(q, k, v, rows, columns, torch.tensor([0, 300]))
    scores = q[:, 0].double() @ k[:, 0].double().T / 4 + (rows.double().mT + columns.double()).flatten(1)
    torch.testing.assert_close(out[:, 0].double(), scores.softmax(1) @ v[:, 0].double(), rtol=0, atol=0.01)


@pytest.mark.parametrize(("ranking", "calls"), [(("cudnn", "torch_flash"), 2), (("torch_flash", "cudnn"), 0)])
def test_cudnn_takes_a_new_shape_if_tuning_chose_it(gpu, monkeypatch, ranking, calls):
    shapes = gpu.add_cudnn()
    gpu.install("aten")
    measured = tuning.Tuning({Shape("sm_90", "attention", "bfloat16", 8, "long"): ranking})
    monkeypatch.setattr(tuning, "current", lambda device: measured)
    assert calls_to_cudnn(shapes, [300], 2) == calls


@pytest.mark.parametrize("library", [4, "4 behind aten"])
@pytest.mark.parametrize("head_size", [72, 80, 104])
def test_the_gradients_of_version_4(gpu, library, head_size):
    kernel = gpu.install(library)
    AttentionCase("heads", (20, 9), head_size=head_size).check(None, torch.bfloat16, backward=True)
    assert {call["q"].shape[2] for call in kernel.calls} == {head_size, head_size + -head_size % 32}


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += [] if op.is_view else [op]
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("library", "offsets"), [("aten", [0, 30, 70]), (2, [0, 30, 70]), (3, [0, 70])])
def test_tight_offsets_need_no_op_beside_the_kernel(gpu, monkeypatch, library, offsets):
    kernel = gpu.install(library)
    q, k, v = torch.randn(70, 3, 2, 80).bfloat16().unbind(1)
    results, given = (q.contiguous(), torch.empty(2, 70)), known_offsets(offsets, CPU)
    monkeypatch.setattr(kernel, "forward", lambda *args: results)
    call = RotaryAttentionCall(q, k, v, given, given, None, 0.1, (-1, -1), None, None, False)
    backend = registry.find("torch_flash" if library == "aten" else "flash_attn")
    with Log() as log:
        backend.attention(call)
    assert [op for op in log.ops if "flash" not in str(op)] == []


@pytest.mark.parametrize("source", ["the hub", "vLLM"])
def test_a_copy_that_is_loaded_later(gpu, monkeypatch, source):
    kernel, backend = StrictKernel(-torch.inf, reads_past_segments=True), registry.find("flash_attn")
    assert registry.why_unavailable(backend)
    if source == "the hub":
        (module,) = libraries.version_3(kernel).values()
        monkeypatch.setitem(sys.modules, "_flash_attn3_cuda_1a2b3c.flash_attn_interface", module)
    else:

        def varlen(q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, softmax_scale=None,
                   causal=False, window_size=None, return_softmax_lse=False, fa_version=2):  # fmt: skip
            assert (return_softmax_lse, fa_version) == (True, 3)
            bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
            return kernel.forward(q, k, v, *bounds, softmax_scale, causal, *window_size)

        module = ModuleType("interface")
        module.flash_attn_varlen_func, module.is_fa_version_supported = varlen, lambda version: version == 3
        for name in ("vllm", "vllm.vllm_flash_attn.flash_attn_interface"):
            monkeypatch.setitem(sys.modules, name, module)
    flash_attn.look_again()
    assert f"version 3 is loaded from {source}" in backend.describe()
    tower_calls.check("images", None, torch.bfloat16, CPU)
    assert kernel.calls[0]["longest"] == 136


@pytest.mark.parametrize(("architecture", "library", "size"), [("sm_90", 3, 256), ("sm_120", 4, 64)])
def test_a_deterministic_backward_that_would_raise_is_declined(gpu, monkeypatch, architecture, library, size):
    gpu.become(architecture)
    gpu.install(library)
    q, offsets = torch.empty(8, 1, size, dtype=torch.bfloat16), torch.tensor([0, 8])
    call = AttentionBackwardCall(q, q, q, offsets, offsets, None, 0.1, (-1, -1), q, q, q, None)
    assert registry.why_unable(registry.find("flash_attn"), call) is None
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "no deterministic backward" in registry.why_unable(registry.find("flash_attn"), call)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_kernels_get_tight_offsets_that_the_host_knows(own_registry, name, backend):
    calls = []
    kernels = {
        each: lambda call, each=each: calls.append(call) or getattr(reference, each)(call)
        for each in ("attention", "attention_backward")
    }
    vitops.register_backend("logging", **kernels)
    stock, tower = stock_and_copy(name)
    vitops.compile(tower, backend=backend) if backend else vitops.patch(tower)
    inputs = make_inputs(stock)
    assert_near(gradients(tower, inputs), gradients(stock, inputs))
    assert len(calls) == 4
    for call in calls:
        assert known(call.cu_seqlens).values == call.cu_seqlens.unique().tolist()
        assert call.max_seqlen == (max(call.lengths) if call.cu_seqlens_k is call.cu_seqlens else None)
