"""GELU's `1 + tanh(x)` as `2 * sigmoid(2 * x)`, which a CPU works out several times as fast, with no cancellation."""

import torch
from torch.fx import Graph

from vitops.integrations.inductor.nodes import aten, call, on_cpu, replace, value


def by_sigmoid(graph: Graph) -> None:
    for node in on_cpu(graph, aten.add.Tensor):
        tanh, one = node.args
        is_tanh = getattr(tanh, "target", None) is aten.tanh.default and len(tanh.users) == 1
        if is_tanh and one == 1 and not node.kwargs and value(tanh.args[0]).dtype == torch.float32:
            sigmoid = call(graph, aten.sigmoid.default, call(graph, aten.mul.Tensor, tanh.args[0], 2))
            replace(node, call(graph, aten.mul.Tensor, sigmoid, 2))
            graph.erase_node(tanh)
