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
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    script = ROOT / "tests" / "distributed" / "on_two_ranks.py"
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, script, str(rank), tmp_path / "store", *checks]
                ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        statuses = [rank.wait(TIME_LIMIT) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    report = "\n".join(log.read_text() for log in logs)
    assert statuses == [0, 0], report
    assert [line for line in report.splitlines() if line in checks] == checks * 2
