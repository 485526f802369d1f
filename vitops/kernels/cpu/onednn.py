"""Linear layers through oneDNN, which ships inside torch. It is given the module's own weights, and keeps no copy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops._internals import torch as internals

# oneDNN takes some 20 microseconds to start a product, which a thinner layer, or a smaller product, would not win back.
MIN_WEIGHTS = 256 * 256
MIN_MULTIPLIES = 1 << 20
_INT8_ROWS = 768


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` is a matrix. The result is contiguous."""
    if x.shape[0] * weight.numel() < MIN_MULTIPLIES or not torch.backends.mkldnn.enabled:
        return F.linear(x, weight, bias).contiguous()
    # It reads a bias as if it were contiguous.
    out: Tensor = internals.onednn_linear(x, weight, None if bias is None else bias.contiguous(), "none", [], "")
    return out


def int8_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`x @ weight`, of int8, summed exactly and then rounded to `dtype`."""
    out = x.new_empty(x.shape[0], weight.shape[1], dtype=dtype)
    # Some rows at a time, so that the sums in int32 stay in the cache.
    pieces = -(-x.shape[0] // _INT8_ROWS) or 1
    sums = x.new_empty(-(-x.shape[0] // pieces), weight.shape[1], dtype=torch.int32)
    for rows, out_rows in zip(x.chunk(pieces), out.chunk(pieces), strict=True):
        out_rows.copy_(internals.int8_product(rows, weight, out=sums[: rows.shape[0]]))
    return out
