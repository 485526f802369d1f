import os
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import vitops
from vitops.cli import main
from vitops.cli.check import plan, tasks
from vitops.kernels import reference
from vitops.kernels.choice import registry


def check(capsys, *arguments):
    status = main(["check", "--jobs", "1", "--dtype", "float32", *arguments])
    captured = capsys.readouterr()
    return status, captured.out + captured.err


def counts(output, backend, group):
    """Passed, failed and declined."""
    return tuple(map(int, re.search(rf"{backend} +\S+ +float32 +{group} +(\d+) +(\d+) +(\d+)", output).groups()))


def test_every_available_backend_is_checked_and_the_others_say_why(capsys):
    registry._unavailable |= dict.fromkeys(["cpu", "triton"], "has tests of its own")
    vitops.register_backend("absent", rotary=reference.rotary, unavailable=lambda: "no [bold]driver :smile:")
    status, output = check(capsys, "--case", "one token")
    assert status == 0
    for backend in registry.backends():
        if not registry.why_unavailable(backend):
            assert sum(counts(output, backend.name, "backward")) == 2
    assert counts(output, "reference", "forward") == (2, 0, 0)
    assert "unavailable: no [bold]driver :smile:" in output


def test_missing_kernel_is_not_a_pass(capsys):
    vitops.register_backend("half", attention=reference.attention, priority=-1)
    status, output = check(capsys, "--backend", "half", "--case", "one token")
    assert (status, counts(output, "half", "forward")) == (0, (1, 0, 1))
    assert "has no rotary kernel" in output
    assert "reference" not in output


def unwritten_tail(call):
    out, lse = reference.attention(call)
    out[int(call.cu_seqlens[-1]) :] = 1
    return out, lse


def wrong_gradient(call):
    grad_q, grad_k, grad_v = reference.attention_backward(call)
    return grad_q, grad_k * 1.001, grad_v


def raising(call):
    raise OSError("kernel [/oops] fell over\nat line 3")


@pytest.mark.parametrize(
    ("kernels", "group", "message"),
    [
        ({"attention": unwritten_tail}, "forward", "out is not 0 on rows past the last offset"),
        ({"attention_backward": wrong_gradient}, "backward", "grad_k: largest error"),
        ({"attention": raising}, "forward", "OSError: kernel [/oops] fell over"),
    ],
)
def test_faulty_backend_fails(capsys, kernels, group, message):
    vitops.register_backend("faulty", priority=-1, **kernels)
    status, output = check(capsys, "--backend", "faulty", "--case", "long tail")
    assert (status, counts(output, "faulty", group)) == (1, (0, 1, 0))
    assert message in output
    assert f"long tail (float32, {group})" in output


def test_backend_that_declines_everything_does_not_pass(capsys):
    vitops.register_backend("fussy", attention=reference.attention, declines=lambda call: "needs: a miracle")
    status, output = check(capsys, "--backend", "fussy", "--backend", "sdpa", "--case", "ragged")
    assert (status, counts(output, "fussy", "forward")) == (1, (0, 0, 1))
    assert "needs: a miracle" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "nope"], "unknown backend 'nope'; the backends are"),
        (["--backend", "absent"], "backend 'absent' is unavailable: no driver"),
        (["--case", "nope"], "no check has 'nope' in its name"),
    ],
)
def test_bad_choice(capsys, arguments, message):
    vitops.register_backend("absent", rotary=reference.rotary, unavailable=lambda: "no driver")
    status, output = check(capsys, *arguments)
    assert status == 2
    assert message in output


@pytest.mark.parametrize("arguments", [["--device", "cuda:99"], ["--device", "meta"], ["--jobs", "0"]], ids=str)
def test_bad_option(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert repr(arguments[1]) in capsys.readouterr().err


@pytest.mark.parametrize("served", ["meta", "cpu"])
def test_backend_is_checked_on_the_first_device_that_it_serves(monkeypatch, served):
    def explain(op, x, *rest):
        return SimpleNamespace(backend="sdpa" if x.device.type == served else None)

    monkeypatch.setattr(plan, "explain", explain)
    planned = list(
        plan.for_backend(registry.find("sdpa"), [torch.device("meta"), torch.device("cpu")], [torch.float32])
    )
    assert {task.device.type for task in planned} == {served}


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only where there is no GPU")
def test_interpreted_triton_skips_large_cases_and_takes_bfloat16(capsys):
    pytest.importorskip("triton")
    assert "too large for Triton's interpreter" in check(capsys, "--backend", "triton", "--case", "70,000")[1]
    status, output = check(capsys, "--backend", "triton", "--dtype", "bfloat16", "--case", "one token")
    assert status == 0
    assert "8 passed, 0 failed, 0 declined" in output


def test_checks_run_in_other_processes_and_a_crash_is_a_failure():
    task = next(plan.for_backend(registry.find("sdpa"), [torch.device("cpu")], [torch.float32]))
    assert [outcome.status for outcome in tasks.run_all([task], jobs=2)] == ["passed"]
    crash = tasks.Task("sdpa", task.device, task.dtype, "forward", "crash", partial(os._exit, 1))
    (outcome,) = tasks.run_all([crash], jobs=2)
    assert (outcome.status, outcome.reason[:14]) == ("failed", "a process died")
