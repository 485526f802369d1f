"""A private op for linear layers on a CPU, which picks the fastest product once it knows the count of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, call, on_cpu, replace, value
from vitops.kernels.cpu.linear import MIN_MULTIPLIES, MIN_WEIGHTS, ROWS_FOR_BFLOAT16, ROWS_TO_WIDEN, linear

# On Zen 4, oneDNN's bfloat16 was as fast as ours on weights of 384 by 384, and with gradients at any size.
_MIN_EAGER_WEIGHTS_IN_BFLOAT16 = 512 * 512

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
        gains = dtype in (*widened, *rerouted) and is_ours_faster(dtype, rows, inner, columns, widens=dtype in widened)
        if gains and not node.kwargs and all(value(each).shape == value(right).shape[1:] for each in bias):
            operands = left, call(graph, aten.permute.default, right, [1, 0]), *(bias or [None])
            replace(node, call(graph, linear_op, *operands, dtype in widened))


def is_ours_faster(
    dtype: torch.dtype, rows: Any, inner: Any, columns: Any, *, widens: bool, is_eager: bool = False
) -> bool:
    """`dtype` is one that this processor widens or reroutes. A size that is a symbol counts as large enough."""
    if is_known(rows * inner * columns < MIN_MULTIPLIES):
        return False
    if widens:
        return not is_known(rows < ROWS_TO_WIDEN)
    if dtype == torch.bfloat16:
        is_level = is_eager and (inner * columns < _MIN_EAGER_WEIGHTS_IN_BFLOAT16 or torch.is_grad_enabled())
        if is_level or is_known(rows < ROWS_FOR_BFLOAT16):
            return False
    # One of the three sizes counts the tokens: in a weight's gradient, it is the one that is summed over.
    widths = [size for size in (rows, inner, columns) if isinstance(size, int)]
    return len(widths) >= 2 and widths[-1] * widths[-2] >= MIN_WEIGHTS
