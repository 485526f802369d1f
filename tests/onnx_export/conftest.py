import functools

import pytest
import torch

import vitops
from tests.support.towers import make_tower

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A function that gives the file of a tiny tower, which it makes once."""

    @functools.cache
    def export(name, dtype=torch.float32, **changes):
        path = tmp_path_factory.mktemp(name) / "tower.onnx"
        tower = make_tower(name, **changes).to(dtype).train()
        vitops.export_onnx(tower, path)
        assert all(each.training for each in tower.modules())
        return path

    return export
