"""Linear layers in floats, where `F.linear` is slow. They are given the module's own weights, and keep no copy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops._internals import torch as internals
from vitops.kernels.cpu import abi, library, products
from vitops.kernels.cpu.endings import ended

# A product takes some 20 microseconds to start, which a thinner layer, or a smaller product, would not win back.
MIN_WEIGHTS = 256 * 256
MIN_MULTIPLIES = 1 << 20
# With fewer rows, to convert the weights takes longer than the faster product saves. On a Zen 5 core capped at AVX2,
# weights of 2,048 by 2,048 broke even between 8 and 12 rows.
ROWS_TO_WIDEN = 12
# With fewer rows of bfloat16, PyTorch's own product is as fast as ours.
ROWS_FOR_BFLOAT16 = 32
# Our kernel gives each row a lane. On Zen 5 it was level with oneDNN at four rows, and 1.4 times as slow at one.
_ROWS_FOR_OUR_KERNEL = 4


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    in_float32: bool,
    activation: int = 0,
    residual: Tensor | None = None,
) -> Tensor:
    """`F.linear` of a matrix, with a contiguous result. PyTorch sums half precision in float32 anyway."""
    is_small = x.shape[0] * weight.numel() < MIN_MULTIPLIES
    is_usual = x.shape[1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    if in_float32 and x.shape[0] >= ROWS_TO_WIDEN:
        out = F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    elif in_float32 or is_small or not is_usual or not torch.backends.mkldnn.enabled:
        out = F.linear(x, weight, bias)
    elif has_kernel(x.dtype) and _suit_our_kernel(x, weight):
        return abi.linear(x, weight, bias, activation, residual)
    else:
        # It reads a bias as if it were contiguous.
        out = internals.onednn_linear(x, weight, None if bias is None else bias.contiguous(), "none", [], "")
    return ended(out, activation, residual)


def _suit_our_kernel(x: Tensor, weight: Tensor) -> bool:
    has_sizes = x.shape[0] >= _ROWS_FOR_OUR_KERNEL and x.shape[1] <= abi.LARGEST_HEAD
    return has_sizes and abi.is_in_words(x) and abi.is_in_words(weight)


def has_kernel(dtype: torch.dtype) -> bool:
    """Ours reads the weights where they lie, and oneDNN packs them again in every call."""
    loaded, needed = products.loaded(), {torch.float32: "avx512", torch.bfloat16: "avx512_bf16"}.get(dtype)
    return loaded is not None and needed is not None and loaded.isa >= library.ISAS.index(needed)
