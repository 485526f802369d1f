"""A tower or a program that is not on the CPU gives the CPU's file, and stays where it is."""

from pathlib import Path

import pytest
import torch

import vitops
from tests.support.fresh import output_of
from tests.support.towers import make_tower

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("device", ["npu", "cuda"])
@pytest.mark.parametrize("name", ["idefics3", "inkling2", "minicpmv4_6", "qwen2_5_vl"])
def test_from_another_device(name, device, exported, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if device == "npu" and (torch.__version__ < "2.11" or torch.cuda.is_available()):
        pytest.skip("a simulated device needs torch 2.11, and a GPU is the better test")
    script, path = (HERE / "on_another_device.py").read_text(), [HERE.parent / "plugins" / "simulated_npu"]
    assert "passed" in output_of(script, device, name, tmp_path, exported(name), path=path * (device == "npu"))


def test_weights_with_no_values_are_refused(tmp_path):
    layer, tower = torch.nn.Linear(2, 2, device="meta"), make_tower("idefics3").to("meta")
    for each in (tower, torch.export.export(layer, (torch.ones(2, device="meta"),))):
        with pytest.raises(ValueError, match="on the meta device"):
            vitops.export_onnx(each, tmp_path / "a.onnx")
    assert "not patched" in vitops.describe(tower)
    assert not list(tmp_path.iterdir())
