"""Arguments for every op in the namespace: strided views, empty inputs, options and gradients."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitops._internals import torch as internals
from vitops.kernels.int8 import round_weight
from vitops.testing._case import Case, Device
from vitops.testing._cases import CASES

Sample = tuple[Any, ...]

_CASE_NAMES = {
    "varlen_attention": (
        "grouped heads",
        "no tokens",
        "gradient of lse",
        "last stride of 2",
        "max_seqlen of 0",
        "ALiBi, by segment",
        "soft cap",
    ),
    "grid_bias_attention": ("grid bias, grouped heads", "grid bias, no tokens", "grid bias, strided"),
    "rotary_attention": ("fused, partial", "fused, no tokens", "fused, strided", "fused, soft cap and ALiBi"),
    "rotary": ("rotary, broadcast tables", "rotary, no tokens", "rotary, channels first"),
    "rotary_qk": ("q and k, grouped", "q and k, no tokens", "q and k, batched"),
}


def op_names() -> list[str]:
    """Every op in `torch.ops.vitops`, as the dispatcher knows them."""
    names = internals.all_op_names.or_else(lambda: [f"vitops::{name}" for name in torch.ops.vitops])()
    return sorted(name.removeprefix("vitops::") for name in names if name.startswith("vitops::"))


def samples(op_name: str, dtype: torch.dtype, device: Device = "cpu") -> Iterator[Sample]:
    """Positional arguments for `torch.ops.vitops.<op_name>`. Grid ops take no floats, and ignore `dtype`."""
    if op_name not in _SAMPLERS:
        raise LookupError(f"vitops::{op_name} has no samples")
    return _SAMPLERS[op_name](dtype, device)


def _cases(op_name: str) -> list[Case]:
    by_name = {case.name: case for case in CASES}
    return [by_name[name] for name in _CASE_NAMES[op_name]]


def _forward(op_name: str, dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    for index, case in enumerate(_cases(op_name)):
        trained = 1 if index == 2 else 5  # one sample leaves all but its first input frozen
        yield tuple(
            x.detach().requires_grad_() if at < trained and isinstance(x, Tensor) and x.is_floating_point() else x
            for at, x in enumerate(case.arguments(dtype, device))
        )


def _attention_backward(op_name: str, dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    for index, case in enumerate(_cases(op_name)):
        arguments = case.arguments(dtype, device)
        out, lse = getattr(torch.ops.vitops, op_name)(*arguments)
        grad_lse = torch.ones_like(lse) if index == 2 else None
        if op_name == "rotary_attention":  # `table_grads` stands before the last two.
            arguments = *arguments[:-2], index != 2, *arguments[-2:]
        yield out.cos()[:, :1].expand_as(out), grad_lse, out, lse, *arguments


def _rotary_backward(op_name: str, dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    for index, case in enumerate(_cases(op_name)):
        *xs, cos, sin, interleaved = case.arguments(dtype, device)
        yield *xs, *(None if index == 2 else x.cos() for x in xs), cos, sin, interleaved


def _grid(options: list[Sample], dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    mixed = torch.tensor([[1, 10, 6], [3, 2, 4]], device=device)
    for option in options:
        yield mixed, 84, 2, *option
    yield mixed.int().T.contiguous().T, 84, 1, *options[0]
    yield mixed[:0], 0, 2, *options[0]


def _int8_round(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    x = torch.arange(2 * 5 * 80, device=device).sin().view(2, 5, 80).to(dtype)
    yield from ((each,) for each in (x, x[0, :, 1::2].T, x[:, :0]))
    yield x, x[0, 0], x[:, :, ::2].flatten()[::5], 1e-3


def _int8_linear(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    for index, (x, *norm) in enumerate(_int8_round(dtype, device)):
        weight = torch.arange(7 * x.shape[-1], device=device).cos().view(7, -1)
        bias = None if index == 1 else weight[:, 0].to(dtype)
        epilogue = ("gelu", x[..., :7]) if norm else ()
        yield *torch.ops.vitops.int8_round(x, *norm), *round_weight(weight), bias, dtype, *epilogue


def _wave(shape: tuple[int, ...], dtype: torch.dtype, device: Device) -> Tensor:
    """Values that vary, with no random state."""
    return (torch.arange(math.prod(shape), device=device) * len(shape) + shape[0]).sin().view(shape).to(dtype)


def _trained(*arguments: Any) -> Sample:
    return tuple(x.detach().requires_grad_() if isinstance(x, Tensor) else x for x in arguments)


def _linear(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    """The first is large enough for the fastest products."""
    x, weight = _wave((2, 17, 256), dtype, device), _wave((256, 256), dtype, device) / 64
    yield _trained(x, weight, weight[:, 0])
    yield *_trained(x[0, :5, :14:2].T), weight[:3, :5]
    yield _trained(x[:, :3, :8].transpose(0, 1), weight[:8, :4].T, weight[0, :4], "silu", x[:, :3, :4].transpose(0, 1))
    yield _trained(x[:, :0], weight)


def _linear_backward(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    for index, (x, weight, *_) in enumerate(_linear(dtype, device)):
        grad = _wave((*x.shape[:-1], len(weight)), dtype, device) / 8
        yield _trained(grad, None if index == 1 else x, None if index == 2 else weight, index != 1)


def _masked_attention(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    q, k, v = (_wave((2, 9, heads, 8), dtype, device).transpose(1, 2) for heads in (4, 2, 2))
    is_real = torch.arange(9, device=device) < torch.tensor([9, 4], device=device).view(2, 1, 1, 1)
    yield *_trained(q, k, v.cos()), is_real, False, 0.5
    yield *_trained(q, k.mT.contiguous().mT, v[..., :6]), None, True
    yield *_trained(q.contiguous(), k, v), _wave((9, 9), dtype, device), False, None, 2.0
    yield _trained(q[:, :, :0], k, v)


def _segment_attention(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    q, k, v = (_wave((12, heads, 8), dtype, device) for heads in (4, 2, 2))
    offsets, key_offsets = torch.tensor([[0, 4, 8, 8, 11], [0, 3, 3, 5, 12]], device=device)
    yield *_trained(q, k, v[..., ::2]), offsets, None, 0.5, True
    yield *_trained(q, k, v.cos()), offsets, key_offsets, None, False, 2
    yield *_trained(q[:0], k[:0], v[:0]), offsets[:1]


def _cached_attention(dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    q, k, v = (_wave((2, heads, 20, 8), dtype, device).transpose(1, 2) for heads in (4, 2, 2))
    lengths, starts = torch.tensor([[20, 7], [3, 7]], device=device)
    yield q[:, :1], k, v.cos(), lengths, starts.int()
    yield q[:, :3], k, v[..., :6], None, None, 0.5, True, (9, -1), 2.0
    yield q, k, v[..., ::2], lengths
    yield q[:, :0], k, v, lengths


def _recomputing_backward(op_name: str, dtype: torch.dtype, device: Device) -> Iterator[Sample]:
    for given in _SAMPLERS[op_name](dtype, device):
        arguments = [x.detach() if isinstance(x, Tensor) else x for x in given]
        yield getattr(torch.ops.vitops, op_name)(*arguments).cos(), *arguments


_SAMPLERS: dict[str, Callable[[torch.dtype, Device], Iterator[Sample]]] = {
    **{name: partial(_forward, name) for name in _CASE_NAMES},
    "varlen_attention_backward": partial(_attention_backward, "varlen_attention"),
    "rotary_attention_backward": partial(_attention_backward, "rotary_attention"),
    "grid_bias_attention_backward": partial(_attention_backward, "grid_bias_attention"),
    "rotary_backward": partial(_rotary_backward, "rotary"),
    "rotary_qk_backward": partial(_rotary_backward, "rotary_qk"),
    "masked_attention": _masked_attention,
    "masked_attention_backward": partial(_recomputing_backward, "masked_attention"),
    "segment_attention": _segment_attention,
    "segment_attention_backward": partial(_recomputing_backward, "segment_attention"),
    "cached_attention": _cached_attention,
    "linear": _linear,
    "linear_backward": _linear_backward,
    "int8_round": _int8_round,
    "int8_linear": _int8_linear,
    "grid_checked": partial(_grid, [()]),
    "grid_positions": partial(_grid, [()]),
    "grid_cu_seqlens": partial(_grid, [(), (False,)]),
    "grid_windows": partial(_grid, [(2,)]),
    "grid_interpolation": partial(_grid, [(5, "bilinear", True), (4, "bicubic", False)]),
}
