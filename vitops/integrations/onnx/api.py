"""The public function. It imports its work at first use."""

import os
from importlib.util import find_spec

import torch
from torch import nn


def export_onnx(
    tower: "nn.Module | torch.export.ExportedProgram", path: str | os.PathLike[str], *, connector: bool = False
) -> None:
    """Save a tower, as `vitops.export` takes it, or a program that uses our ops, as one ONNX file for every size.

    The file is run in ONNX Runtime, and compared with PyTorch, before it replaces anything at `path`. Weights of
    about 2 GB and more go in a second file beside it.

    With `connector`, a whole Idefics3 or SmolVLM model gives one more output, `pooler_output`: the connector's, on the
    tower's last hidden state.
    """
    if not isinstance(tower, (nn.Module, torch.export.ExportedProgram)):
        raise TypeError(f"tower must be a torch.nn.Module or an ExportedProgram, got {type(tower).__name__}")
    if not isinstance(connector, bool):
        raise TypeError(f"connector must be True or False, got {type(connector).__name__}")
    if connector and not isinstance(tower, nn.Module):
        raise ValueError("connector=True needs a whole Idefics3 or SmolVLM model, got an ExportedProgram")
    if missing := [name for name in ("onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise ImportError(f"export_onnx needs {' and '.join(missing)}: pip install '.[onnx]' in a clone of vitops")
    from vitops.integrations.onnx.exporting import export_to

    export_to(tower, path, connector)
