"""Rewrites of int8 products: our own, and torchao's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from vitops._internals import torch as internals
from vitops.integrations.inductor.nodes import aten, call, convert, on_cpu, only_user, replace, value

_ROUND = torch.ops.vitops.int8_round.default


def round_with_norms(module: GraphModule) -> None:
    """A layer norm that only int8 layers use is done while its row is rounded. This takes Dynamo's graph."""
    for norm in module.graph.find_nodes(op="call_function", target=F.layer_norm):
        for idle in [each for each in norm.users if each.target is getattr and not each.users]:
            module.graph.erase_node(idle)  # Dynamo records that `is_cpu` was read.
        if len(norm.args) != 5 or not all(_only_rounds(user) for user in norm.users):
            continue
        (x, _, weight, bias, epsilon), out = norm.args, norm.meta.get("example_value")
        given = [each.meta.get("example_value") if isinstance(each, Node) else None for each in (x, weight, bias)]
        if out is None or not out.is_cpu or out.requires_grad or not isinstance(epsilon, float):
            continue
        if all(isinstance(each, Tensor) and each.dtype == out.dtype for each in given) and given[1].dim() == 1:  # type: ignore[union-attr]
            # The op stands where the norm stood, since x may be written to after that.
            with module.graph.inserting_before(norm):
                fused = module.graph.call_function(_ROUND, (x, weight, bias, epsilon))
            for user in list(norm.users):
                fused.meta = user.meta
                replace(user, fused)
            module.graph.erase_node(norm)
    module.recompile()


def _only_rounds(node: Node) -> bool:
    return node.target is _ROUND and len(node.args) + len(node.kwargs) == 1


def round_once(graph: Graph) -> None:
    """Layers that take the same input, such as those for q, k and v, share its codes."""
    first: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=_ROUND):
        if (earlier := first.setdefault((node.args, *node.kwargs.items()), node)) is not node:
            replace(node, earlier)


def reroute_torchao(graph: Graph) -> None:
    """Its dynamic int8 product becomes one op that writes floats, and is fast with or without VNNI.

    As it is traced, it writes a large tensor of int32, sums each row of the weights again in every call, and casts
    its input three times.
    """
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
        result.replace_all_uses_with(_whole_product(graph, signed, right, dtype))
    # Inductor would scale q, k and v apart, one head at a time, which takes several times as long.
    for split in graph.find_nodes(op="call_function", target=aten.split_with_sizes.default) if found else ():
        heads = split.args[0]
        if _is(heads, aten.reshape.default) and value(rows := heads.args[0]).dim() == 2:
            with graph.inserting_before(heads):
                strides = [value(rows).shape[1], 1]
                heads.replace_input_with(rows, call(graph, internals.materialise.get(), rows, strides))
    graph.eliminate_dead_code()


def _whole_product(graph: Graph, signed: Node, weight: Node, dtype: torch.dtype) -> Node:
    """`signed @ weight` as `int8_linear`, with scales of one."""

    def filled(like: Node, dim: int, number: int, dtype: torch.dtype) -> Node:
        size = value(like).shape[dim]
        size = size if isinstance(size, int) else call(graph, aten.sym_size.int, like, dim)
        node = graph.call_function(aten.full.default, ([size], number), {"dtype": dtype, "device": value(like).device})
        node.meta["val"] = value(like).new_empty(value(like).shape[dim], dtype=dtype)
        return node

    codes = call(
        graph, convert, call(graph, aten.add.Tensor, call(graph, convert, signed, torch.int32), 128), torch.uint8
    )
    rows = codes, filled(signed, 0, 1, torch.float32), filled(signed, 0, 128, torch.uint8)
    columns = call(graph, aten.permute.default, weight, [1, 0]), filled(weight, 1, 1, torch.float32)
    return call(graph, torch.ops.vitops.int8_linear.default, *rows, *columns, None, dtype)


def _is(node: Any, target: Any, *constants: Any) -> bool:
    return isinstance(node, Node) and node.target is target and node.args[1 : 1 + len(constants)] == constants


def _without_offset(product: Any) -> tuple[Any, Any]:
    """The x and the result of `(x + 128) @ w - w.sum(0) * 128`. The x is None for anything else."""
    unsigned, weight = product.args
    result: Any = only_user(product)
    if _is(result, aten.sub.Tensor) and _is(unsigned, convert, torch.uint8):
        shifted, offset = unsigned.args[0], result.args[1]
        if _is(shifted, aten.add.Tensor, 128) and _is(offset, aten.mul.Tensor, 128) and not result.kwargs:
            widened, sums = shifted.args[0], offset.args[0]
            is_signed = _is(widened, convert, torch.int32) and value(widened.args[0]).dtype == torch.int8
            if is_signed and _is(sums, aten.sum.dim_IntList, [0]) and sums.args[0] is weight:
                return widened.args[0], result
    return None, product


def _is_soon_bfloat16(node: Node) -> bool:
    """Whether it is only cast and scaled before it is rounded to bfloat16 anyway."""
    while (user := only_user(node)) and user.target in (convert, aten.mul.Tensor):
        node = user
        if value(node).dtype == torch.bfloat16:
            return True
    return False
