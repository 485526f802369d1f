"""Attention as a patched tower calls it: views of one projection, and offsets whose values the host knows."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

import vitops
from vitops.kernels.choice.registry import forcing
from vitops.kernels.known_offsets import known_offsets
from vitops.testing import _oracle as oracle
from vitops.testing._accuracy import assert_accurate
from vitops.testing._case import Tensors, evaluate, normal

LENGTHS = {"windows": (64, 64, 32, 16), "page": (260,), "images": (136, 136, 20)}
_HEADS, _HEAD_SIZE = 2, 80


def check(name: str, backend: str | None, dtype: torch.dtype, device: torch.device) -> None:
    lengths, generator = LENGTHS[name], torch.Generator().manual_seed(0)
    offsets = known_offsets([0, *accumulate(lengths)], device)
    qkv, upstream = (normal(generator, (sum(lengths), *more, _HEADS, _HEAD_SIZE)).to(dtype) for more in ((3,), ()))
    angles = 3 * normal(generator, (sum(lengths), _HEAD_SIZE // 2)).float()
    tables = angles.cos(), angles.sin()

    def ours(inputs: Tensors) -> Tensors:
        (q, k, v), (cos, sin) = inputs["qkv"].unbind(1), (table.to(device) for table in tables)
        with forcing(backend):
            return {"out": vitops.rotary_attention(q, k, v, cos, sin, offsets)}

    def plain(inputs: Tensors) -> Tensors:
        (q, k, v), (cos, sin) = inputs["qkv"].unbind(1), (table.to(inputs["qkv"].device) for table in tables)
        q, k = (oracle.rotary(x, cos, sin, interleaved=False) for x in (q, k))
        return {"out": oracle.attention(q, k, v, lengths, lengths)[0]}

    def results(function: Callable[[Tensors], Tensors], like: Tensor) -> Tensors:
        inputs = {"qkv": qkv.to(like)}
        return evaluate(function, inputs, None) | evaluate(function, inputs, {"out": upstream.to(like)})

    given, exact = qkv.to(device), results(plain, qkv.double())
    pytorch = results(plain, given)
    for label, result in results(ours, given).items():
        assert_accurate(label, result, exact[label], pytorch[label])
