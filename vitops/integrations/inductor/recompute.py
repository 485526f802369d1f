"""What a block with a grid's bias keeps for its backward pass, on a CPU.

Once the scores are not stored, most of a training step's memory holds values that are quick to work out again.
"""

from operator import getitem

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops._internals.torch import is_marked_for_partitioner, mark_for_recomputing
from vitops.integrations.inductor.nodes import aten, convert, value

# From this many tokens on, the time that attention has saved more than pays for projecting q, k and v a second time.
_MANY_TOKENS = 4096
_COPIES = (convert, aten.constant_pad_nd.default, aten.index.Tensor, aten.clone.default)
_LINEAR = (aten.mm.default, aten.addmm.default)


def keep_little(graph: Graph) -> None:
    """`graph` holds both passes. One with several blocks is left alone, since its sums would reach back through all."""
    calls, backwards = (
        graph.find_nodes(op="call_function", target=op.default)
        for op in (torch.ops.vitops.grid_bias_attention, torch.ops.vitops.grid_bias_attention_backward)
    )
    if len(calls) != 1 or not backwards or not value(calls[0].args[0]).is_cpu:
        return
    if any(map(is_marked_for_partitioner, graph.nodes)):  # A checkpoint of the user's has said what to keep.
        return
    is_large = is_known(value(calls[0].args[0]).shape[0] >= _MANY_TOKENS)
    products = _products_before(calls[0], (aten.bmm.default, *(_LINEAR if is_large else ())))
    backward = {each for each in graph.find_nodes(op="placeholder") if "tangents" in each.name}
    for node in graph.nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
        elif node in products or _is_quick(node):
            mark_for_recomputing(node)


def _is_quick(node: Node) -> bool:
    if node.target is getitem:
        return _is_quick(node.all_input_nodes[0])
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return False
    return torch.Tag.pointwise in tags or getattr(node.target, "is_view", False) or node.target in _COPIES


def _products_before(attention: Node, targets: tuple[object, ...]) -> set[Node]:
    """The products that make the two tables, and the nearest linear layers, if they are among `targets`."""
    seen, waiting = set(), list(attention.all_input_nodes)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += () if node.target in _LINEAR else node.all_input_nodes
    return {node for node in seen if node.target in targets}
