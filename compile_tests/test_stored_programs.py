"""Programs that a release exported, by tools/store_programs.py, still open and give the values that they gave."""

from pathlib import Path

import pytest
import torch

import vitops

PROGRAMS = sorted(Path(__file__).parent.glob("stored/*/*.pt2"))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
@torch.no_grad()
def test_same_values(path, backend):
    inputs, expected = torch.load(path.with_suffix(".values"))
    with vitops.use_backend(backend):
        torch.testing.assert_close(torch.export.load(path).module()(*inputs), expected, rtol=1e-5, atol=1e-5)


def test_they_name_all_13_ops_of_the_first_release():
    nodes = [node for path in PROGRAMS if path.parent.name == "264838c" for node in torch.export.load(path).graph.nodes]
    assert len({str(node.target) for node in nodes if str(node.target).startswith("vitops.")}) == 13
