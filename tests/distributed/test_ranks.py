"""DTensor, DDP, FSDP2 and `split` on gloo ranks over loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT

pytest.importorskip("transformers")

DTENSOR = [
    "first_call_in_inference_mode",
    "sharded_heads_need_no_collective",
    "split_groups_are_redistributed",
    "other_placements_are_redistributed",
]
TRAINING = ["ddp", "fsdp2"]
TIME_LIMIT = 600
SPLIT = [
    "every_rank_gets_every_output",
    "the_work_is_shared_and_gathered_once",
    "ddp",
    "fsdp2",
    "fsdp2_with_an_input_for_each_rank",
    "different_inputs_raise_on_every_rank",
    "a_failure_on_one_rank_reaches_the_others",
    "tensor_parallelism_is_refused",
    "fsdp2_is_no_tensor_parallelism",
]


def output_of(*arguments):
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",  # OpenMP's threads would not survive the fork
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)
    assert result.returncode == 0, result.stdout + result.stderr
    return set(result.stdout.splitlines())


@pytest.mark.parametrize(
    ("script", "ranks", "checks"),
    [
        ("on_two_ranks.py", 2, DTENSOR + TRAINING),
        ("split_on_three_ranks.py", 3, SPLIT),
        pytest.param("on_two_ranks.py", 2, ["both_under_inductor"], marks=pytest.mark.slow),
        pytest.param("on_two_ranks.py", 2, ["the_docs"], marks=pytest.mark.slow),
    ],
    ids=["ops and training", "split", "training under Inductor", "the docs"],
)
def test_ranks(tmp_path, script, ranks, checks):
    lines = output_of(ROOT / "tests" / "distributed" / script, tmp_path / "store", *checks)
    assert {f"{rank} {name}" for rank in range(ranks) for name in checks} <= lines


@pytest.mark.slow
def test_the_example_under_torchrun():
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    lines = output_of(*launcher, ROOT / "examples" / "split_video.py")
    assert {f"rank {rank} has all 240 tokens, and stock's gradients" for rank in range(2)} <= lines
