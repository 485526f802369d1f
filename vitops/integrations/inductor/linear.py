"""A CPU graph's matrix products become `linear`, which picks the fastest once it knows the count of rows."""

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, call, on_cpu, replace, value
from vitops.kernels.cpu.linear import faster_product


def to_our_op(graph: Graph) -> None:
    """A product that is known to be too small to gain stays as Inductor has it."""
    for node in on_cpu(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        is_plain = not node.kwargs and all(value(each).shape == value(right).shape[1:] for each in bias)
        (rows, inputs), outputs = value(left).shape, value(right).shape[1]
        is_by_row = is_known(value(left).stride(1) == 1) and is_known(value(right).stride(0) == 1)
        if is_plain and faster_product(value(node).dtype, rows, inputs, outputs, is_by_row, is_known):
            weight = call(graph, aten.permute.default, right, [1, 0])
            replace(node, call(graph, torch.ops.vitops.linear.default, left, weight, *bias))
