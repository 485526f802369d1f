"""The ops of a decoding step: attention over a cache, and products in floats and in int8."""

import warnings
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

import vitops
from vitops.kernels.choice.registry import forcing
from vitops.kernels.int8 import round_weight
from vitops.testing import _oracle as oracle
from vitops.testing._accuracy import assert_accurate
from vitops.testing._case import normal

_STARTS, _LENGTHS, _PLACES = (0, 7, 40), (300, 90, 41), 320
_ROWS = (1, 5, 16, 70)


def _noise(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [normal(generator, shape).to(dtype) for shape in shapes]


def cached_attention(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    """On transformers' layout, with NaN in every place that no query may see."""
    ranges, counts = list(map(slice, _STARTS, _LENGTHS)), tuple(b - a for a, b in zip(_STARTS, _LENGTHS, strict=True))
    for queries in (1, 3):
        q, *seen = _noise(dtype, (3 * queries, 4, 64), *[(sum(counts), 2, 64)] * 2)
        caches = torch.full((2, 3, 2, _PLACES, 64), torch.nan, dtype=dtype).transpose(2, 3)
        for (cache, x), row in product(zip(caches, seen, strict=True), range(3)):
            cache[row, ranges[row]] = x.split(counts)[row]
        given = [x.to(device) for x in (q.view(3, queries, 4, 64), *caches, *torch.tensor([_LENGTHS, _STARTS]))]
        with forcing(backend):
            out = vitops.cached_attention(*given, causal=True).flatten(0, 1)
        exact, pytorch = (
            oracle.attention(q.to(each), seen[0].to(each), seen[1].to(each), (queries,) * 3, counts, causal=True)[0]
            for each in (torch.float64, dtype)
        )
        assert_accurate("out", out, exact, pytorch)


def _linear(dtype: torch.dtype, device: torch.device) -> None:
    for rows in _ROWS:
        operands = _noise(dtype, (rows, 300), (260, 300), (260,))
        out = vitops.linear(*(x.to(device) for x in operands))
        assert_accurate("out", out, F.linear(*(x.double() for x in operands)), F.linear(*operands))


def _int8_linear(dtype: torch.dtype, device: torch.device) -> None:
    for rows in _ROWS:
        x, weight = _noise(dtype, (rows, 300), (260, 300))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "vitops: int8 layers save memory")
            rounded = torch.ops.vitops.int8_round(x.to(device))
            out = torch.ops.vitops.int8_linear(*rounded, *round_weight(weight.to(device)), None, dtype)
        exact = F.linear(x.double(), weight.double())
        # Both sides are rounded to about 0.7% of their size.
        if not (error := float((out.cpu() - exact).norm() / exact.norm())) < 0.015:
            raise AssertionError(f"out is off by {error:.1%} of its size")


PRODUCTS = {"linear": _linear, "int8 linear": _int8_linear}
