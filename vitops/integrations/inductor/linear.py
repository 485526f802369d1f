"""A CPU graph's matrix products become `linear`, which picks the fastest once it knows the count of rows."""

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, call, on_cpu, replace, value
from vitops.kernels.cpu import products
from vitops.kernels.cpu.linear import faster_product

# Where our kernel leads by a tenth or so, a layer with fewer weights does not win back the op's time in Python.
_WEIGHTS_FOR_A_SMALL_LEAD = 256 << 10


def to_our_op(graph: Graph) -> None:
    """A product that is known to be too small to gain stays as Inductor has it."""
    for node in on_cpu(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        is_plain = not node.kwargs and all(_is_a_row(value(each), value(right)) for each in bias)
        if is_plain and _gains(value(left), value(right)):
            weight = call(graph, aten.permute.default, right, [1, 0])
            replace(node, call(graph, torch.ops.vitops.linear.default, left, weight, *bias))


def _is_a_row(bias: Tensor, right: Tensor) -> bool:
    """To compare the shapes would add a guard on the count of tokens."""
    return bias.dim() == 1 and is_known(bias.shape[0] == right.shape[1])


def _gains(left: Tensor, right: Tensor) -> bool:
    (rows, inputs), outputs, dtype = left.shape, right.shape[1], left.dtype
    if dtype in products.dtypes_to_reroute() and not (dtype == torch.float32 and products.is_float32_slow()):
        # In a weight's gradient, the tokens are what is summed over.
        weights = rows * outputs if is_known(left.stride(0) == 1) and not is_known(rows == 1) else inputs * outputs
        if is_known(weights < _WEIGHTS_FOR_A_SMALL_LEAD):
            return False
    is_by_row = is_known(left.stride(1) == 1) and is_known(right.stride(0) == 1)
    return faster_product(dtype, rows, inputs, outputs, is_by_row, is_known) is not None
