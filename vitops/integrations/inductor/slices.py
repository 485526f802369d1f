"""The backward pass of a slice whose bounds come from a tensor's values, as a packed block's do."""

import sys

from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, value


def drop_bounds_of_whole_ones(graph: Graph) -> None:
    """Inductor's `slice_scatter_noop` fails on a start that it does not know (torch 2.14)."""
    for node in graph.find_nodes(op="call_function", target=aten.slice_scatter.default):
        base, piece = node.args[:2]
        if all(is_known(a == b) for a, b in zip(value(base).shape, value(piece).shape, strict=True)):
            node.args, node.kwargs = (base, piece, 0, 0, sys.maxsize), {}
