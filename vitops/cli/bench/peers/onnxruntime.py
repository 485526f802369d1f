"""ONNX Runtime. Its CPU attention has no half-precision kernels, so converting is part of its time."""

import os
import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitops.cli.bench.peers.peer import Attend, Peer, Runner, batches, runs_of
from vitops.cli.bench.race import UnsuitedError
from vitops.cli.bench.workloads import Pack

_INPUTS = ("q", "k", "v")


def _load() -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    import onnx

    return onnx, onnxruntime


def _session(op: str, heads: int, width: int) -> Any:
    onnx, _ = _load()
    helper = onnx.helper
    if op == "Attention":
        node = helper.make_node(op, _INPUTS, ["out"], q_num_heads=heads, kv_num_heads=heads)
    else:
        node = helper.make_node(op, _INPUTS, ["out"], domain="com.microsoft", num_heads=heads)
    *inputs, out = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["count", "length", width])
        for name in (*_INPUTS, "out")
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], op, inputs, [out]), opset_imports=opsets, ir_version=10)
    return start(model.SerializeToString())


def start(model: bytes | str) -> Any:
    _, onnxruntime = _load()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _prepare(op: str, pack: Pack) -> Attend:
    _, _, heads, head_size = pack.qkv.shape
    session, runs = _session(op, heads, heads * head_size), runs_of(pack.lengths)

    def attend(*qkv: Tensor) -> Tensor:
        out = qkv[2].new_empty(qkv[2].shape)
        for *inputs, target in batches(runs, *qkv, out):
            arrays = [x.flatten(2).float().contiguous().numpy() for x in inputs]
            (result,) = session.run(None, dict(zip(_INPUTS, arrays, strict=True)))
            target.copy_(torch.from_numpy(result).view(target.shape))
        return out

    return attend


def _whole_model(module: nn.Module, example: Tensor, dtype: torch.dtype, in_int8: bool = False) -> Runner:
    if dtype != torch.float32:
        raise UnsuitedError("has no half-precision products on a CPU")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(module, (example,), path, input_names=["x"], opset_version=23, verbose=False)
        session = start(_quantised(path) if in_int8 else path)
    return lambda x: list(map(torch.from_numpy, session.run(None, {"x": x.numpy()})))


def _quantised(path: str) -> str:
    from onnxruntime.quantization import quantize_dynamic

    onnx, _ = _load()
    model, target = onnx.load(path), f"{path}.int8"
    del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their old shapes
    quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], per_channel=True, use_external_data_format=True)
    return target


PEER = Peer(
    {op: partial(_prepare, op) for op in ("MultiHeadAttention", "Attention")},
    default_on=("cpu",),
    load=_load,
    has_backward=False,
    whole_model=_whole_model,
    int8_models={"": partial(_whole_model, in_int8=True)},
)
