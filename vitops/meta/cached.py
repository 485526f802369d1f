"""Arguments and output of `cached_attention`. `B` counts the rows, `T` a row's queries and `L` its places for keys."""

from collections.abc import Sequence

from torch import Tensor

from vitops.meta.attention import check_index_device, check_scale, check_window
from vitops.meta.checks import check_alike, check_float, check_index, check_shape
from vitops.meta.scores import check_softcap

OUTSIDE_THE_CACHE = "each row needs 0 <= starts <= lengths <= the cache's length"


def check_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | None,
    starts: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
) -> None:
    """All that can be checked without reading a tensor's values."""
    shape, keys, values = q.shape, k_cache.shape, v_cache.shape
    fit = len(shape) == len(keys) == len(values) == 4 and keys[:3] == values[:3] and shape[0] == keys[0]
    if not fit or 0 in (shape[2], shape[3], keys[2], values[3]) or shape[3] != keys[3] or shape[2] % keys[2] != 0:
        raise ValueError(
            "q, k_cache and v_cache must be [B, T, H, D], [B, L, Hk, D] and [B, L, Hk, Dv], where Hk divides H, "
            f"got {list(shape)}, {list(keys)} and {list(values)}"
        )
    check_float("q", q)
    check_alike("k_cache", k_cache, "q", q)
    check_alike("v_cache", v_cache, "q", q)
    for name, each in (("lengths", lengths), ("starts", starts)):
        if each is not None:
            check_index(name, each)
            check_shape(name, each, shape[:1])
            check_index_device(name, each, q)
    check_scale(scale)
    check_window(window)
    check_softcap(softcap)


def check_ranges(lengths: list[int], starts: list[int], places: int) -> None:
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if not 0 <= start <= length <= places:
            raise ValueError(f"{OUTSIDE_THE_CACHE}, {places}, got {start} and {length} in row {row}")


def cached_output(q: Tensor, v_cache: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:3], v_cache.shape[3]))
