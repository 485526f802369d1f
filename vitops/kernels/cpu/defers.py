"""The calls that PyTorch's own kernel runs faster than ours. The rule reads shapes, never a clock, so it is steady."""

from typing import TypeGuard

import torch

from vitops.kernels.calls import AttentionCall, Call, RotaryCall
from vitops.kernels.cpu import library, products

# Below this many keys a segment, the loop's cost per call outweighs any faster product.
_MANY_KEYS = 128
# With fewer queries than this, packing the keys costs more than it saves. In float32, PyTorch packs nothing.
_FEW_QUERIES = 16


def _suits_sdpa(call: Call) -> TypeGuard[AttentionCall]:
    if isinstance(call, RotaryCall) or call.k.shape[0] < _MANY_KEYS:
        return False
    # Otherwise `sdpa` has no fused kernel, or skips masked blocks less finely than we do.
    return call.scale > 0 and call.window[0] < 0 and getattr(call, "grad_lse", None) is None


def yields_to_sdpa(call: Call) -> tuple[str, str] | None:
    # These rules look at the whole pack, so one segment could change the bits of another.
    if not _suits_sdpa(call) or torch.are_deterministic_algorithms_enabled():
        return None
    faster_product = _faster_product(call.dtype)
    may_have_few_queries = (
        call.cu_seqlens_k is not call.cu_seqlens
        and call.dtype == torch.float32
        and call.kernel == "attention"
        and call.q.shape[1] == call.k.shape[1]  # we pack a shared key head once for a lone query's heads
    )
    if not faster_product and not may_have_few_queries:
        return None
    queries, keys = _typical_segment(call)
    if keys < _MANY_KEYS:
        return None
    if may_have_few_queries and queries < _FEW_QUERIES:
        return "sdpa", f"segments have under {_FEW_QUERIES} queries, too few to pay for packing their keys"
    return ("sdpa", f"on segments of {_MANY_KEYS} keys and more, {faster_product}") if faster_product else None


def leads_sdpa(dtype: torch.dtype) -> bool:
    """On long segments."""
    return dtype in library.DTYPES and not _faster_product(dtype)


def _faster_product(dtype: torch.dtype) -> str | None:
    if products.use_amx(dtype):
        return "PyTorch multiplies with AMX"
    if dtype == torch.float32 and library.ISAS[library.load().widest_isa] == "portable":
        return "PyTorch's BLAS is tuned for this processor and the portable build is not"
    return None


def _typical_segment(call: AttentionCall) -> tuple[float, float]:
    """Mean queries and keys, each segment counting by its work."""
    shapes = [(queries, keys, queries * keys) for queries, keys in zip(call.lengths, call.lengths_k, strict=True)]
    total = sum(work for _, _, work in shapes) or 1
    return sum(queries * work for queries, _, work in shapes) / total, sum(
        keys * work for _, keys, work in shapes
    ) / total
