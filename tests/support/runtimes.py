"""Run an ONNX file, from tensors to tensors by name."""

import os
import sys

import pytest
import torch


def onnx_runtime(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def run(*inputs):
        feeds = {each.name: x.cpu().numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        outputs = zip(session.get_outputs(), session.run(None, feeds), strict=True)
        return {each.name: torch.from_numpy(x) for each, x in outputs}

    return run


def openvino(path):
    sys.modules.setdefault("openvino_telemetry", None)
    model = pytest.importorskip("openvino").Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda *inputs: {
        port.any_name: torch.from_numpy(x) for port, x in model([x.cpu().numpy() for x in inputs]).items()
    }


RUNTIMES = [onnx_runtime, pytest.param(openvino, marks=pytest.mark.slow)]
