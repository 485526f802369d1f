"""Run an ONNX file, from tensors to tensors by name, and get stock's outputs in the same form."""

import os
import sys

import pytest
import torch

from tests.support.towers import layout_of


def onnx_runtime(path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def run(*inputs):
        feeds = {each.name: x.cpu().numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        outputs = zip(session.get_outputs(), session.run(None, feeds), strict=True)
        return {each.name: torch.from_numpy(x) for each, x in outputs}

    return run


def openvino(path, precision="f32"):
    sys.modules.setdefault("openvino_telemetry", None)
    core = pytest.importorskip("openvino").Core()
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("OpenVINO has no bfloat16 on this processor")
    model = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": precision})
    return lambda *inputs: {
        port.any_name: torch.from_numpy(x) for port, x in model([x.cpu().numpy() for x in inputs]).items()
    }


def openvino_in_bfloat16(path):
    """This is OpenVINO's default for a float32 file, where the processor has bfloat16."""
    return openvino(path, "bf16")


@torch.no_grad()
def stock_outputs(stock, inputs):
    pixels, *others = inputs
    outputs = dict(stock(pixels, **dict(zip(layout_of(stock).names, others, strict=True))))
    lists = {name: outputs.pop(name) for name in list(outputs) if isinstance(outputs[name], list)}
    outputs |= {f"{name}.{index}": x for name, each in lists.items() for index, x in enumerate(each)}
    return {name: x.cpu() for name, x in outputs.items()}


@torch.no_grad()
def image_features(stock, pixels, mask):
    """What a whole model of tiles hands to its language model, by tile."""
    size = stock.config.vision_config.patch_size
    outputs = stock.get_image_features(pixels[None], mask.repeat_interleave(size, 1).repeat_interleave(size, 2)[None])
    features = torch.cat(list(outputs.pooler_output))
    by_tile = features.view(len(pixels), -1, features.shape[-1])
    return {"last_hidden_state": outputs.last_hidden_state, "pooler_output": by_tile}


RUNTIMES = [onnx_runtime, pytest.param(openvino, marks=pytest.mark.slow)]
