"""The float64 results that every contender is held to before it is timed."""

from collections.abc import Sequence
from itertools import accumulate
from math import inf

import torch
from torch import Tensor

from vitops.cli.bench.race import relative_error
from vitops.cli.bench.workloads import Pack
from vitops.testing import _oracle as oracle

# Several times what rounding gives, and far below what any mistake does. `vitops check` has the strict rule.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-3}

_MAX_SCORES = 1 << 26  # of one segment and head; past this, only a sample of the queries is compared


class Expected:
    """Covers the first and the last head. The others must be finite."""

    def __init__(self, pack: Pack, rotary: bool, grad_out: Tensor | None) -> None:
        self._heads = sorted({0, pack.qkv.shape[2] - 1})
        q, k, v = (x.double().requires_grad_(grad_out is not None) for x in pack.qkv[:, :, self._heads].unbind(1))
        if rotary:
            q, k = (oracle.rotary(x, pack.cos, pack.sin, interleaved=False) for x in (q, k))
        step = 1 if grad_out is not None else -(-(max(pack.lengths) ** 2) // _MAX_SCORES)
        rows = [
            range(end - length, end, step) for length, end in zip(pack.lengths, accumulate(pack.lengths), strict=True)
        ]
        self._rows = torch.tensor([row for segment in rows for row in segment], device=q.device)
        with torch.enable_grad():
            out, _ = oracle.attention(q[self._rows], k, v, tuple(map(len, rows)), pack.lengths)
        grads = () if grad_out is None else torch.autograd.grad(out, (q, k, v), grad_out[:, self._heads].double())
        self._results = out.detach(), *grads

    def error_of(self, results: Sequence[Tensor]) -> float:
        """The largest error among `results`: the output, the three gradients, or all four."""
        if not all(x.isfinite().all() for x in results):
            return inf
        pairs = zip(results, self._results[-len(results) :], strict=True)
        return max(relative_error(result.detach()[:, self._heads][self._rows], exact) for result, exact in pairs)
