"""The adapter for attention kernels that take each segment's length on the host.

They also expect every length to be positive, and the lengths to cover every row.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import inf
from typing import Any

import torch
from torch import Tensor

from vitops.kernels.adapt.adapters import Kernel
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, blank_results, checked_offsets

_BY_QUERY = ("q", "out", "grad_out", "cos", "sin", "row_bias", "column_bias")
_BY_KEY = ("k", "v")
_BY_HEAD_THEN_QUERY = ("lse", "grad_lse")


@dataclass(frozen=True)
class _Rows:
    """The rows of one side, queries or keys, that the kernel gets."""

    total: int
    kept: slice | Tensor
    offsets: Tensor

    def take(self, x: Tensor) -> Tensor:
        return x[self.kept]

    def put_back(self, x: Tensor, blank: float) -> Tensor:
        if len(x) == self.total:
            return x
        whole = x.new_full((self.total, *x.shape[1:]), blank)
        whole[self.kept] = x
        return whole


def _rows(spans: list[tuple[int, int]], x: Tensor, dtype: torch.dtype) -> _Rows:
    offsets = [0, *accumulate(end - start for start, end in spans)]
    kept: slice | Tensor = slice(spans[0][0], spans[-1][1])
    if offsets[-1] != spans[-1][1] - spans[0][0]:  # a dropped segment lies between them
        kept = torch.cat([torch.arange(*span, device="cpu") for span in spans]).to(x.device)
    return _Rows(len(x), kept, torch.tensor(offsets, dtype=dtype, device="cpu"))


def lengths_on_host(kernel: Kernel) -> Kernel:
    def adapted(call: AttentionCall) -> Any:
        q_offsets, k_offsets = checked_offsets(call)
        spans = list(zip(pairwise(q_offsets), pairwise(k_offsets), strict=True))
        kept = [index for index, (rows, keys) in enumerate(spans) if rows[0] < rows[1] and keys[0] < keys[1]]
        live = [spans[index] for index in kept]
        if not live:
            return blank_results(call)

        queries = _rows([span for span, _ in live], call.q, call.cu_seqlens.dtype)
        keys = queries if k_offsets is q_offsets else _rows([span for _, span in live], call.k, call.cu_seqlens.dtype)
        changes: dict[str, Any] = {"cu_seqlens": queries.offsets, "cu_seqlens_k": keys.offsets}
        for name in (*_BY_QUERY, *_BY_KEY, *_BY_HEAD_THEN_QUERY):
            if (x := getattr(call, name, None)) is not None:
                rows = keys if name in _BY_KEY else queries
                changes[name] = rows.take(x.T).T if name in _BY_HEAD_THEN_QUERY else rows.take(x)
        if call.alibi_slopes is not None and len(kept) < len(spans):
            changes["alibi_slopes"] = call.alibi_slopes[kept]
        results = kernel(replace(call, **changes))
        if isinstance(call, AttentionBackwardCall):
            sides = queries, keys, keys, queries, queries
            return tuple(rows.put_back(grad, 0) for rows, grad in zip(sides, results, strict=False))
        return queries.put_back(results[0], 0), queries.put_back(results[1].T, -inf).T.contiguous()

    return adapted
