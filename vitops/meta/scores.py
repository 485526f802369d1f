"""The arguments that change attention's scores: a soft cap, ALiBi's slopes and a grid's bias."""

from itertools import pairwise

from torch import Tensor

from vitops.meta.checks import check_alike, check_device, check_float

# Kernels hold the cap and its reciprocal in float32.
_SMALLEST_CAP, _LARGEST_CAP = 1e-30, 1e30


def check_softcap(softcap: float | None) -> None:
    if softcap and not _SMALLEST_CAP <= softcap <= _LARGEST_CAP:
        raise ValueError(f"softcap must be from {_SMALLEST_CAP} to {_LARGEST_CAP}, or 0 for none, got {softcap}")


def check_slopes(q: Tensor, cu_seqlens: Tensor, alibi_slopes: Tensor | None) -> None:
    if alibi_slopes is None:
        return
    check_float("alibi_slopes", alibi_slopes)
    check_device("alibi_slopes", alibi_slopes, "q", q)
    shape = [cu_seqlens.shape[0] - 1, q.shape[1]]
    if alibi_slopes.dim() not in (1, 2) or list(alibi_slopes.shape) != shape[-alibi_slopes.dim() :]:
        raise ValueError(
            f"alibi_slopes must be [heads] or [segments, heads], {shape[1:]} or {shape}, got {list(alibi_slopes.shape)}"
        )


def check_grid_bias(q: Tensor, row_bias: Tensor, column_bias: Tensor) -> None:
    for name, table, side in (("row_bias", row_bias, "rows"), ("column_bias", column_bias, "columns")):
        if table.dim() != 3 or table.shape[0] != q.shape[0] or table.shape[1] != q.shape[1] or table.shape[2] == 0:
            raise ValueError(
                f"{name} must be [tokens, heads, {side} > 0] with q's tokens and heads, {list(q.shape[:2])},"
                f" got shape {list(table.shape)}"
            )
        check_alike(name, table, "q", q)


def check_grid_fits(offsets: list[int], row_bias: Tensor, column_bias: Tensor) -> None:
    rows, columns = row_bias.shape[2], column_bias.shape[2]
    for index, (start, end) in enumerate(pairwise(offsets)):
        if end - start > rows * columns:
            raise ValueError(
                f"segment {index} of cu_seqlens has {end - start} tokens, but row_bias and column_bias cover only"
                f" {rows} rows of {columns} columns, {rows * columns} keys"
            )
