"""A private op for linear layers on a CPU, which picks the fastest product once it knows the count of rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.inductor.nodes import aten, call, on_cpu, replace, value
from vitops.kernels.cpu import onednn

# With fewer rows, to convert the weights takes longer than the faster product saves. On a Zen 5 core capped at AVX2,
# weights of 2,048 by 2,048 broke even between 8 and 12 rows.
_ROWS_TO_WIDEN = 12
# bfloat16 goes to oneDNN either way. Our op only saves a pass for the bias, which pays from this many rows.
_ROWS_FOR_BFLOAT16 = 32

# Inductor would lower oneDNN's own op only for weights that are constants.
_library = torch.library.Library("_vitops", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias, bool in_float32) -> Tensor")


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, in_float32: bool) -> Tensor:
    """`F.linear` of a matrix, through oneDNN or else in float32, in which PyTorch sums half precision anyway."""
    if not in_float32:
        return onednn.linear(x, weight, bias)
    if x.shape[0] < _ROWS_TO_WIDEN:
        return F.linear(x, weight, bias).contiguous()
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype).contiguous()


# The op has no autograd kernel, which would cost each call of it in Inductor's code some microseconds.
_library.impl("linear", _product, "CPU")
linear_op = torch.ops._vitops.linear.default


@torch.library.register_fake("_vitops::linear", lib=_library)
def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, in_float32: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def to_our_op(graph: Graph, widened: list[torch.dtype], for_onednn: list[torch.dtype]) -> None:
    """A product that is known to be too small to gain stays as Inductor has it."""
    for node in on_cpu(graph, aten.mm.default, aten.addmm.default):
        *bias, left, right = node.args
        (rows, inner), columns, dtype = value(left).shape, value(right).shape[1], value(node).dtype
        if dtype in widened:
            gains = not is_known(rows < _ROWS_TO_WIDEN) and not is_known(rows * inner * columns < onednn.MIN_MULTIPLIES)
        else:
            is_short = dtype == torch.bfloat16 and is_known(rows < _ROWS_FOR_BFLOAT16)
            gains = dtype in for_onednn and not is_short and _suits_onednn(rows, inner, columns)
        if gains and not node.kwargs and all(value(each).shape == value(right).shape[1:] for each in bias):
            operands = left, call(graph, aten.permute.default, right, [1, 0]), *(bias or [None])
            replace(node, call(graph, linear_op, *operands, dtype in widened))


def _suits_onednn(rows: Any, inner: Any, columns: Any) -> bool:
    # One of the three sizes counts the tokens: in a weight's gradient, it is the one that is summed over.
    widths = [size for size in (rows, inner, columns) if isinstance(size, int)]
    is_wide = len(widths) >= 2 and widths[-1] * widths[-2] >= onednn.MIN_WEIGHTS
    return is_wide and not is_known(rows * inner * columns < onednn.MIN_MULTIPLIES)
