"""A call of SDPA with a few queries, as in a decoding step. The kernel reads the cache and the mask where they lie."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.attention import choice
from vitops.kernels import cached
from vitops.kernels.choice import registry
from vitops.kernels.cpu import abi, products
from vitops.meta.cached import check_cached
from vitops.ops.direct import is_profiled, is_unobserved

# With fewer keys than this for each query, SDPA is done before we have made up for our time in Python.
_KEYS_FOR_A_QUERY = 4


def may_pay(query: Tensor, key: Tensor, is_known: Callable[[Any], bool] = bool) -> bool:
    """By the sizes of `[B, H, T, D]` alone. A size that is a symbol counts as long enough, but not as few."""
    queries = query.shape[2]
    is_few = is_known(queries <= abi.FEW_TOKENS) and not is_known(key.shape[2] < _KEYS_FOR_A_QUERY * queries)
    return is_few and query.is_cpu and _has_kernel()


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: object
) -> Tensor | None:
    """The output as `[B, T, H, D]`, for grouped heads or not. None if SDPA must give it, or would raise."""
    if is_causal or not is_unobserved(query, key, value, mask) or not query.dim() == key.dim() == value.dim() == 4:
        return None
    if not may_pay(query, key) or choice.is_sdpa_wanted() or not (scale is None or isinstance(scale, (int, float))):
        return None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    try:
        check_cached(q, k, v, None, None, scale)
        if mask is not None:
            if mask.dim() < 2 or mask.dtype not in (torch.bool, torch.float32, q.dtype):
                return None
            mask = mask.expand(*query.shape[:3], key.shape[2]).transpose(1, 2)
    except (TypeError, ValueError, RuntimeError):
        return None
    if not cached.suits_our_kernel(q, k, v) or (mask is not None and mask.stride(3) != 1):
        return None
    registry.note_own_kernel("cpu")
    with torch.profiler.record_function("vitops::cached_attention") if is_profiled() else nullcontext():
        return abi.cached_attention(q, k, v, None, None, scale, (-1, -1), None, mask)


@torch.compiler.assume_constant_result
def _has_kernel() -> bool:
    return products.has_step_kernels()
