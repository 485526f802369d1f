"""OpenVINO, with a model compiled for each shape. It computes in bfloat16 where the CPU can, else in float32."""

import logging
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vitops.cli.bench.peers.peer import Attend, Peer, Runner, batches, runs_of
from vitops.cli.bench.race import UnsuitedError
from vitops.cli.bench.workloads import Pack

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_SWAP_TOKENS_AND_HEADS = [0, 2, 1, 3]
_models: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def _load() -> Any:
    # Importing it sends a usage event, unless this module cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino
    import openvino.opset13

    return openvino


def _request(layout: str, dtype: torch.dtype, count: int, length: int, heads: int, head_size: int) -> Any:
    openvino = _load()
    ops, element = openvino.opset13, getattr(openvino.Type, _TYPES[dtype])
    if layout == "packed":
        parameters = [ops.parameter([count, length, 3, heads, head_size], element)]
        inputs = [ops.squeeze(part, 2) for part in ops.split(parameters[0], 2, 3).outputs()]
    else:
        shape = [count, heads, length, head_size] if layout == "heads first" else [count, length, heads, head_size]
        inputs = parameters = [ops.parameter(shape, element) for _ in range(3)]
    if layout != "heads first":
        inputs = [ops.transpose(x, _SWAP_TOKENS_AND_HEADS) for x in inputs]
    out = ops.transpose(ops.scaled_dot_product_attention(*inputs), _SWAP_TOKENS_AND_HEADS)

    return start(openvino.Model([out], parameters), dtype)


def start(model: Any, dtype: torch.dtype, **more: Any) -> Any:
    core = _load().Core()
    native = dtype == torch.bfloat16 and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if native else "f32",
        "ENABLE_CPU_PINNING": False,
    }
    return core.compile_model(model, "CPU", options | more).create_infer_request()


def _shared(openvino: Any, x: Tensor) -> Any:
    """A view of contiguous `x`. NumPy has no bfloat16, so the bytes go as they are."""
    element = getattr(openvino.Type, _TYPES[x.dtype])
    return openvino.Tensor(x.view(torch.uint8).numpy(), openvino.Shape(list(x.shape)), element)


def _prepare(layout: str, pack: Pack) -> Attend:
    openvino, runs = _load(), runs_of(pack.lengths)
    request_for = cache(partial(_request, layout, pack.qkv.dtype))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = v.new_empty(v.shape)
        if layout != "packed":
            sources = [q, k, v]
        else:  # rotary leaves q and k outside the packed tensor
            sources = [pack.qkv if q.data_ptr() == pack.qkv.data_ptr() else torch.stack([q, k, v], dim=1)]
        for *inputs, target in batches(runs, *sources, out):
            inputs = [(x.transpose(1, 2) if layout == "heads first" else x).contiguous() for x in inputs]
            request = request_for(*target.shape)
            for index, x in enumerate(inputs):
                request.set_input_tensor(index, _shared(openvino, x))
            request.set_output_tensor(_shared(openvino, target))
            request.infer(share_outputs=True)
        return out

    return attend


def _whole_model(module: nn.Module, example: Tensor, dtype: torch.dtype) -> Runner:
    return _runner(_converted(module, example), dtype)


def _int8_model(group: int, module: nn.Module, example: Tensor, dtype: torch.dtype) -> Runner:
    """The blocks' weights in int8, and activations rounded in groups. A calibrated recipe has far more error."""
    if find_spec("nncf") is None:
        raise UnsuitedError("needs nncf")
    model = _converted(module, example)
    import nncf

    nncf.set_log_level(logging.ERROR)
    outside_the_blocks = nncf.IgnoredScope(patterns=[r"^(?!.*(blocks|layers)\.\d).*"])
    with redirect_stdout(None):  # its progress bars
        model = nncf.compress_weights(model, ignored_scope=outside_the_blocks)
    return _runner(model, dtype, DYNAMIC_QUANTIZATION_GROUP_SIZE=group)


def _converted(module: nn.Module, example: Tensor) -> Any:
    """Once for floats and int8, since to trace a tower takes minutes and leaves the heap gigabytes larger."""
    if module not in _models:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that its trace holds for this shape alone
            _models[module] = _load().convert_model(module, example_input=example, input=list(example.shape))
    return _models[module].clone()


def _runner(model: Any, dtype: torch.dtype, **options: Any) -> Runner:
    request = start(model, dtype, **options)
    return lambda x: list(map(torch.from_numpy, request.infer([x.numpy()], share_inputs=True).values()))


PEER = Peer(
    {layout: partial(_prepare, layout) for layout in ("packed", "tokens first", "heads first")},
    default_on=("cpu",),
    load=_load,
    has_backward=False,
    whole_model=_whole_model,
    int8_models={f"groups of {group}": partial(_int8_model, group) for group in (32, 128)},
)
