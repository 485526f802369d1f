"""The benchmark's calls of the flash libraries' public functions, which bypass the adapters."""

import pytest
import torch

from vitops.cli.bench import attention, machine
from vitops.cli.bench.jobs import Job
from vitops.cli.bench.peers import PEERS


@pytest.mark.parametrize(("library", "name"), [("aten", "torch-flash"), (2, "flash-attn-2"), (3, "flash-attn-3")])
def test_peer_gives_the_right_output_and_gradients(gpu, monkeypatch, library, name):
    monkeypatch.setattr(machine, "peak_flops", lambda dtype, device: None)
    gpu.install(library)
    PEERS[name].load()
    job = Job("training", "mixed", head_size=8)
    _, entry = attention.measure(job, torch.device("cpu"), {name: PEERS[name]}, [], patches=60, runs=1).entries
    assert (entry.name, entry.status, entry.note) == (name, "timed", "")
