"""torchao's dynamic int8 product, as one op that writes floats.

As it is traced, it writes a large tensor of int32, sums each row of the weights again in every call, and casts
its input three times.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vitops._internals import torch as internals
from vitops.integrations.inductor.nodes import aten, call, convert, on_cpu, value
from vitops.kernels.cpu import onednn

_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define("int8_linear(Tensor x, Tensor weight, ScalarType dtype) -> Tensor")
_library.impl("int8_linear", onednn.int8_linear, "CPU")


@torch.library.register_fake("_vitops::int8_linear", lib=_library)
def _fake_int8_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1], dtype=dtype)


def to_onednn(graph: Graph) -> None:
    found = False
    for node in on_cpu(graph, internals.int8_product.get().default):
        found = True
        left, right = node.args
        signed, result = (left, node) if value(left).dtype == torch.int8 else _without_offset(node)
        if signed is None or not result.users or any(user.target is not convert for user in result.users):
            continue
        if not all(value(user).is_floating_point() for user in result.users):
            continue
        dtype = torch.bfloat16 if _is_soon_bfloat16(result) else torch.float32
        result.replace_all_uses_with(call(graph, torch.ops._vitops.int8_linear.default, signed, right, dtype))
    # Inductor would scale q, k and v apart, one head at a time, which takes several times as long.
    for split in graph.find_nodes(op="call_function", target=aten.split_with_sizes.default) if found else ():
        heads = split.args[0]
        if _is(heads, aten.reshape.default) and value(rows := heads.args[0]).dim() == 2:
            with graph.inserting_before(heads):
                strides = [value(rows).shape[1], 1]
                heads.replace_input_with(rows, call(graph, internals.materialise.get(), rows, strides))
    graph.eliminate_dead_code()


def _is(node: Any, target: Any, *constants: Any) -> bool:
    return isinstance(node, Node) and node.target is target and node.args[1 : 1 + len(constants)] == constants


def _without_offset(product: Any) -> tuple[Any, Any]:
    """The x and the result of `(x + 128) @ w - w.sum(0) * 128`. The x is None for anything else."""
    unsigned, weight = product.args
    result = next(iter(product.users))
    if len(product.users) == 1 and _is(result, aten.sub.Tensor) and _is(unsigned, convert, torch.uint8):
        shifted, offset = unsigned.args[0], result.args[1]
        if _is(shifted, aten.add.Tensor, 128) and _is(offset, aten.mul.Tensor, 128) and not result.kwargs:
            widened, sums = shifted.args[0], offset.args[0]
            is_signed = _is(widened, convert, torch.int32) and value(widened.args[0]).dtype == torch.int8
            if is_signed and _is(sums, aten.sum.dim_IntList, [0]) and sums.args[0] is weight:
                return widened.args[0], result
    return None, product


def _is_soon_bfloat16(node: Node) -> bool:
    """Whether it is only cast and scaled before it is rounded to bfloat16 anyway."""
    while len(node.users) == 1 and (node := next(iter(node.users))).target in (convert, aten.mul.Tensor):
        if value(node).dtype == torch.bfloat16:
            return True
    return False
