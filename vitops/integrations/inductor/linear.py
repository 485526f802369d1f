"""A private op for linear layers on a CPU, which picks the fastest product once it knows the count of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, call, on_cpu, replace, value
from vitops.kernels.cpu.linear import MIN_MULTIPLIES, MIN_WEIGHTS, ROWS_FOR_BFLOAT16, ROWS_TO_WIDEN, linear

_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool in_float32, int activation=0, Tensor? residual=None) -> Tensor"
)
# The op has no autograd kernel, which would cost each call of it in Inductor's code some microseconds.
_library.impl("linear", linear, "CPU")
linear_op = torch.ops._vitops.linear.default


@torch.library.register_fake("_vitops::linear", lib=_library)
def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def to_our_op(graph: Graph, widened: list[torch.dtype], rerouted: list[torch.dtype]) -> None:
    """A product that is known to be too small to gain stays as Inductor has it."""
    for node in on_cpu(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        (rows, inner), columns, dtype = value(left).shape, value(right).shape[1], value(node).dtype
        if dtype in widened:
            gains = not is_known(rows < ROWS_TO_WIDEN) and not is_known(rows * inner * columns < MIN_MULTIPLIES)
        else:
            is_short = dtype == torch.bfloat16 and is_known(rows < ROWS_FOR_BFLOAT16)
            gains = dtype in rerouted and not is_short and _is_large(rows, inner, columns)
        if gains and not node.kwargs and all(value(each).shape == value(right).shape[1:] for each in bias):
            operands = left, call(graph, aten.permute.default, right, [1, 0]), *(bias or [None])
            replace(node, call(graph, linear_op, *operands, dtype in widened))


def _is_large(rows: Any, inner: Any, columns: Any) -> bool:
    # One of the three sizes counts the tokens: in a weight's gradient, it is the one that is summed over.
    widths = [size for size in (rows, inner, columns) if isinstance(size, int)]
    is_wide = len(widths) >= 2 and widths[-1] * widths[-2] >= MIN_WEIGHTS
    return is_wide and not is_known(rows * inner * columns < MIN_MULTIPLIES)
