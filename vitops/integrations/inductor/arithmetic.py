"""Two rewrites of a CPU graph's arithmetic."""

import torch
from torch.fx import Graph

from vitops.integrations.inductor.nodes import aten, call, convert, on_cpu, replace, value


def gelu_by_sigmoid(graph: Graph) -> None:
    """A CPU works out `2 * sigmoid(2 * x)` several times as fast as `1 + tanh(x)`, and with no cancellation."""
    for node in on_cpu(graph, aten.add.Tensor):
        tanh, one = node.args
        is_tanh = getattr(tanh, "target", None) is aten.tanh.default and len(tanh.users) == 1
        if is_tanh and one == 1 and not node.kwargs and value(tanh.args[0]).dtype == torch.float32:
            sigmoid = call(graph, aten.sigmoid.default, call(graph, aten.mul.Tensor, tanh.args[0], 2))
            replace(node, call(graph, aten.mul.Tensor, sigmoid, 2))
            graph.erase_node(tanh)


def widen_sums(graph: Graph) -> None:
    """Sum over the tokens in float64, and round once.

    Inductor adds up to 4,096 float32 terms in one way and more in another, and guards on which. So the gradient of a
    bias or of a norm would compile again for a large image.
    """
    for node in on_cpu(graph, aten.sum.dim_IntList):
        terms, dims, *rest = node.args
        sizes = value(terms).shape
        is_over_tokens = any(isinstance(sizes[dim], torch.SymInt) for dim in dims or () if sizes)
        if value(node).is_floating_point() and is_over_tokens:
            options = {name: each for name, each in node.kwargs.items() if name != "dtype"}
            wide = call(graph, node.target, call(graph, convert, terms, torch.float64), dims, *rest, **options)
            node.target, node.args, node.kwargs = convert, (wide, value(node).dtype), {}
