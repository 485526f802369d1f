"""The Ascend package, installed by pip, on a simulated PrivateUse1 device."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.fresh import output_of

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ascend")
    source = shutil.copytree(ROOT / "plugins" / "ascend", folder / "source")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True)
    return folder / "site"


@pytest.mark.skipif(torch.__version__ < "2.11", reason="a PrivateUse1 device in Python needs torch 2.11")
def test_on_a_simulated_npu(installed):
    pytest.importorskip("transformers")
    script = (HERE / "on_simulated_npu.py").read_text()
    assert "passed" in output_of(script, path=[installed, HERE / "simulated_npu"], CUDA_VISIBLE_DEVICES="")


def test_without_torch_npu(installed):
    script = """
import sys, torch, vitops
assert "vitops_ascend" not in sys.modules
q = torch.ones(3, 1, 4)
assert torch.equal(vitops.varlen_attention(q, q, q, torch.tensor([0, 3])), q)
print(vitops.explain(vitops.varlen_attention, q, q, q, torch.tensor([0, 3])))
"""
    explanation = output_of(script, path=[installed], CUDA_VISIBLE_DEVICES="")
    assert "ascend: its plugin vitops_ascend:register failed to load: ModuleNotFoundError" in explanation
