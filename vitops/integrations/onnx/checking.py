"""Run a file in ONNX Runtime, and compare it with PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Of the error's norm to the values'. They pass a deep tower's roundings, and no wrong segment or position.
_TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 5e-2}


def check(path: Path, inputs: Sequence[Any], expected: Sequence[Any]) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as the library loads
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    arrays = [x.detach().cpu().numpy() for x in inputs if isinstance(x, Tensor)]
    outputs = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)})
    for each, array, right in zip(session.get_outputs(), outputs, expected, strict=True):
        if cause := _difference(torch.as_tensor(array), torch.as_tensor(right).cpu()):
            raise RuntimeError(f"the ONNX file was not saved, because its output {each.name} {cause}")


def _difference(found: Tensor, right: Tensor) -> str | None:
    if found.shape != right.shape:
        return f"has the shape {list(found.shape)}, and PyTorch's has {list(right.shape)}"
    differs = found != right  # so equal infinities do not count
    error = (found.double() - right.double())[differs].norm()
    scale = right.double()[right.isfinite()].norm()
    if not error <= _TOLERANCES.get(right.dtype, 0) * scale:  # NaN too
        return f"differs from PyTorch's by {error / scale:.2g} of its size"
    return None
