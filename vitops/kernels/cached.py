"""Attention over a cache: on the CPU's own kernel, and on every other backend as packed segments."""

import torch
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.kernels.choice import registry
from vitops.kernels.cpu import abi, library, products
from vitops.kernels.known_offsets import made_by_us
from vitops.meta.cached import OUTSIDE_THE_CACHE, check_ranges


def suits_our_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """More queries pay for packing the keys, as the kernel for segments does."""
    if not (q.is_cpu and 0 < q.shape[1] <= abi.FEW_TOKENS and q.dtype in library.DTYPES):
        return False
    is_dense = q.stride(3) == k.stride(3) == v.stride(3) == 1 and max(q.shape[3], v.shape[3]) <= abi.LARGEST_HEAD
    return is_dense and registry.forced_name() in (None, "cpu") and products.loaded() is not None


def check_values(k: Tensor, lengths: Tensor | None, starts: Tensor | None) -> None:
    """In a graph or on a device, bad ones fail an assertion, as a bad index does, so that nothing waits."""
    rows, places = k.shape[:2]
    if not torch.compiler.is_compiling() and all(each is None or each.is_cpu for each in (lengths, starts)):
        ends = [places] * rows if lengths is None else lengths.tolist()
        check_ranges(ends, [0] * rows if starts is None else starts.tolist(), places)
    else:
        first, past = _ranges(k, lengths, starts)
        assert_on_device(((first >= 0) & (first <= past) & (past <= places)).all(), OUTSIDE_THE_CACHE)


def as_segments(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`varlen_attention`'s first five arguments. Before each row, a segment with no queries takes the unused keys."""
    (rows, queries), places = q.shape[:2], k.shape[1]
    steps = torch.arange(2 * rows + 1, device=q.device)
    ends = torch.stack(_ranges(k, lengths, starts), dim=1) + steps[:rows, None] * places
    offsets, key_offsets = (steps // 2 * queries).int(), torch.cat([steps[:1], ends.flatten()]).int()
    if not torch.compiler.is_compiling():  # `check_values` has run, and Dynamo cannot mark a tensor.
        offsets, key_offsets = made_by_us(offsets), made_by_us(key_offsets)
    return q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, key_offsets


def _ranges(k: Tensor, lengths: Tensor | None, starts: Tensor | None) -> list[Tensor]:
    return [
        k.new_full(k.shape[:1], default, dtype=torch.int64) if given is None else given.to(k.device, torch.int64)
        for given, default in ((starts, 0), (lengths, k.shape[1]))
    ]
