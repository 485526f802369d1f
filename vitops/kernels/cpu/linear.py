"""Linear layers in floats, on the fastest product for their sizes. It is given the module's own weights.

oneDNN's float32 product is not among the choices: it keeps a kernel for each shape, about 2 MB for each length in
training, and is up to 300 times slower on an operand that is not dense.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops.kernels import linear as reference
from vitops.kernels.choice import registry
from vitops.kernels.cpu import abi, library, products

Product = Callable[[Tensor, Tensor, Tensor | None, str | None, Tensor | None], Tensor]

# A product takes some 20 microseconds to start, which a thinner layer, or a smaller product, would not win back.
MIN_WEIGHTS = 256 * 256
MIN_MULTIPLIES = 1 << 20
# With fewer rows, to convert the weights takes longer than the faster product saves. On a Zen 5 core capped at AVX2,
# weights of 2,048 by 2,048 broke even between 8 and 12 rows.
_ROWS_TO_WIDEN = 12
# Our kernel reads a transposed operand in float32 alone, and on Zen 4 that paid where each size is at least this.
_SIDE_TO_TRANSPOSE = 64


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    (outputs, inputs), product = weight.shape, None
    if x.is_cpu and inputs and registry.forced_name() != "reference":
        product = faster_product(x.dtype, x.numel() // inputs, inputs, outputs, x.stride(-1) == weight.stride(1) == 1)
    return (product or reference.linear)(x, weight, bias, activation, residual)


def faster_product(
    dtype: torch.dtype, rows: Any, inputs: Any, outputs: Any, is_by_row: bool, is_known: Callable[[Any], bool] = bool
) -> Product | None:
    """What beats `F.linear` on this processor, if anything. A size that is a symbol counts as large enough.

    `is_by_row` says that in both operands a row's inputs lie side by side, as they do in a forward pass.
    """
    if is_by_row and is_known(rows <= abi.FEW_TOKENS) and dtype in library.DTYPES and products.has_step_kernels():
        is_thin = is_known(rows * outputs == 0) or is_known(inputs * outputs < MIN_WEIGHTS)
        return None if is_thin or is_known(inputs > abi.LARGEST_HEAD) else abi.linear
    if is_known(rows * inputs * outputs < MIN_MULTIPLIES):
        return None
    if dtype not in products.dtypes_to_reroute():
        is_widened = dtype in products.dtypes_slower_than_float32() and not is_known(rows < _ROWS_TO_WIDEN)
        return _in_float32 if is_widened else None
    if dtype == torch.bfloat16 and (not is_by_row or is_known(inputs % 2 == 1)):  # The kernel takes these in pairs.
        return None
    if is_by_row:
        is_thin = is_known(inputs * outputs < MIN_WEIGHTS)
    else:
        is_thin = any(is_known(size < _SIDE_TO_TRANSPOSE) for size in (rows, inputs, outputs))
    return None if is_thin or is_known(inputs > abi.LARGEST_HEAD) else abi.linear


def _in_float32(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    """PyTorch sums half precision in float32 anyway."""
    out = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
    return reference.epilogue(out.to(x.dtype), activation, residual)
