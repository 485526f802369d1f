"""The check that the kernels pass before they serve."""

from dataclasses import replace

import pytest
import torch

import vitops
from tests.support.packs import DEVICE
from tests.support.towers import one_warning
from vitops.cli import main
from vitops.kernels.calls import AttentionCall
from vitops.kernels.choice import registry
from vitops.kernels.triton import attention, attention_backward, interpreter, launch, proof, rotary
from vitops.kernels.triton.grid import patch_width
from vitops.testing import CASES

BY_NAME = {case.name: case for case in CASES}
KERNELS = [(attention, "ragged"), (attention, "fused, tail"), (attention_backward, "ragged"), (rotary, "rotary")]
CHANGED = [
    (attention, "fused, soft cap and ALiBi", "softcap"),
    (attention_backward, "ALiBi, equal segments", "alibi_slopes"),
    (attention_backward, "grid bias, one row", "column_bias"),
]


@pytest.fixture(autouse=True)
def as_on_a_new_gpu(repairs, own_registry, monkeypatch):
    monkeypatch.setattr(proof, "_proved", set())
    monkeypatch.setattr(proof, "failures", {})
    assert registry.why_unavailable(registry.find("triton")) is None
    if DEVICE == "cpu":
        monkeypatch.setattr(interpreter, "is_interpreted", lambda: False)
        monkeypatch.setattr("vitops.kernels.devices.why_not_a_recent_gpu", lambda device: None)
        monkeypatch.setattr(launch, "tile_architecture", lambda device: "sm_90")
    for name in ("cpu", "flash_attn", "cudnn", "torch_flash"):
        del registry._backends[name]


def explained(case):
    return vitops.explain(getattr(torch.ops.vitops, case.op), *case.arguments(torch.bfloat16, DEVICE))


@pytest.mark.parametrize(("module", "name"), KERNELS)
def test_right_kernels_are_checked_once(monkeypatch, module, name):
    calls, real = [], module.run
    monkeypatch.setattr(module, "run", lambda call: calls.append(call) or real(call))
    for _ in range(2):
        BY_NAME[name].check(None, torch.bfloat16, DEVICE, backward=module is attention_backward)
    assert len(calls) == 3


@pytest.mark.parametrize("fault", [lambda results: [1.1 * x for x in results], lambda results: results[9]])
@pytest.mark.parametrize(("module", "name"), KERNELS)
def test_a_kernel_that_is_wrong_or_raises_never_serves(monkeypatch, module, name, fault):
    real = module.run
    monkeypatch.setattr(module, "run", lambda call: fault(real(call)))
    with one_warning("failed its check against SDPA"):
        for _ in range(2):
            BY_NAME[name].check(None, torch.bfloat16, DEVICE, backward=module is attention_backward)
    assert "failed its check against SDPA" in explained(BY_NAME["ragged"]).reasons["triton"]


def call_of(module, name):
    """The call that `module` gets in this case. The proof reads only its shapes."""
    calls, case = [], BY_NAME[name]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(proof, "why_failed", lambda call, kernel: calls.append(call) or "declined")
        case.check(None, torch.bfloat16, DEVICE, backward=module is attention_backward)
    return next(call for call in calls if call.kernel == module.__name__.rpartition(".")[2])


@pytest.mark.parametrize(("module", "name", "option"), CHANGED)
def test_each_change_to_the_scores_has_a_check_of_its_own(module, name, option):
    call = call_of(module, name)
    assert proof.why_failed(call, module.run) is None
    plain = replace(call, softcap=None, alibi_slopes=None, row_bias=None, column_bias=None)
    proof._proved = {proof._kind(plain)}
    with one_warning("a result is off by"):
        assert proof.why_failed(call, lambda each: module.run(replace(each, **{option: 2 * getattr(each, option)})))


@pytest.mark.parametrize("grid", [(64, 64), (14, 14), (40, 40), (48, 128)], ids=str)
def test_the_check_of_a_grid_reaches_whole_patches_and_those_on_an_edge(grid):
    """They run in different loops, and nearly all of a real call's patches are whole."""
    q = torch.empty(1, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    tables = {name: q.new_empty(1, 1, side) for name, side in zip(("row_bias", "column_bias"), grid, strict=True)}
    offsets = torch.tensor([0, 1], dtype=torch.int32, device=DEVICE)
    sample, _ = proof._attention_sample(AttentionCall(q, q, q, offsets, offsets, None, 1.0, (-1, -1), **tables))
    block = launch.tiles_for(sample).long.visited
    band = block // patch_width(*grid, block) * grid[1]
    lengths = sample.cu_seqlens.diff().tolist()
    assert band < max(lengths) <= grid[0] * grid[1]
    assert any(length % band for length in lengths)


def test_a_capture_puts_the_check_off(monkeypatch):
    monkeypatch.setattr(attention, "run", lambda call: 1 / 0)
    with monkeypatch.context() as capture:
        capture.setattr("vitops.kernels.devices.is_capturing", lambda device: True)
        assert explained(BY_NAME["ragged"]).backend == "triton"
    with one_warning("ZeroDivisionError"):
        assert explained(BY_NAME["ragged"]).backend == "sdpa"


@pytest.mark.filterwarnings("ignore:vitops. the triton backend failed")
@pytest.mark.parametrize(("module", "options"), [(attention, []), (rotary, ["--backend", "sdpa"])])
def test_a_failed_proof_fails_vitops_check(monkeypatch, capsys, module, options):
    real, case = module.run, ["--dtype", "bfloat16", "--case", "a tower's windows"]
    monkeypatch.setattr(module, "run", lambda call: [1.1 * x for x in real(call)])
    assert main(["check", *case, "--device", DEVICE, "--jobs", "1", *options]) == 1
    assert "triton failed its check" in " ".join(capsys.readouterr().out.split())
