"""DTensor, DDP and FSDP2 on two gloo ranks over loopback."""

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
TRAINING = ["ddp", "fsdp2", "the_docs"]
TIME_LIMIT = 600


def test_two_ranks(tmp_path):
    checks = DTENSOR + TRAINING
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",  # OpenMP's threads would not survive the fork
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, ROOT / "tests" / "distributed" / "on_two_ranks.py", tmp_path / "store", *checks]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIME_LIMIT)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {f"{rank} {name}" for rank in range(2) for name in checks} <= set(result.stdout.splitlines())
