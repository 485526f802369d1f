"""The int8 ops in plain PyTorch, for any device, and the rounding of weights that goes with them.

Both sides of a product are rotated alike, which leaves the product as it was and spreads each outlier over the whole
row. Stored weights depend on the rotation, so it must never change.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops.kernels.linear import epilogue
from vitops.meta.int8 import Operands, rotated_width

_LEAST_SPAN = 1e-30  # This keeps the inverse of a scale finite.


class Rotation(NamedTuple):
    """Signs, and then for an odd `m` and a width of `m * 2^p`, Hartley's transform of `m` blocks and Hadamard's within.

    The second step is orthogonal, and its own inverse. As two small matrix products it costs far less than as one.
    """

    signs: Tensor
    inner: Tensor
    outer: Tensor

    def mix(self, x: Tensor) -> Tensor:
        return (self.outer @ (x.reshape(*x.shape[:-1], len(self.outer), len(self.inner)) @ self.inner)).reshape(x.shape)

    def undo(self, x: Tensor, channels: int) -> Tensor:
        return (self.mix(x) * self.signs).narrow(-1, 0, channels)


def rotation(width: int, device: torch.device) -> Rotation:
    block = width & -width
    blocks, inner = width // block, min(block, 64)
    turns = torch.arange(blocks, device=device)
    angles = (turns[:, None] * turns % blocks).float() * (2 * math.pi / blocks)
    outer = torch.kron((angles.cos() + angles.sin()) * width**-0.5, _hadamard(block // inner, device))
    return Rotation(_signs(width, device).float(), _hadamard(inner, device), outer)


def rotate(x: Tensor) -> Tensor:
    """`[..., K]` to `[..., P]`, in float32: pad with zeros, flip some signs, and mix all the channels."""
    width = rotated_width(x.shape[-1])
    steps = rotation(width, x.device)
    return steps.mix(F.pad(x.float(), (0, width - x.shape[-1])) * steps.signs)


def _signs(width: int, device: torch.device) -> Tensor:
    """Without them, mixing would gather a row's mean into one channel. They are the top bit of a 32-bit hash."""
    hashes = torch.arange(width, device=device) * 0x4F1BBCDD & 0xFFFFFFFF
    return 1 - 2 * ((hashes ^ hashes >> 15) * 0x2C1B3C6D >> 31 & 1)


def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], dim=1), torch.cat([matrix, -matrix], dim=1)])
    return matrix


def round_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rotated = rotate(x)
    below, above = (-rotated.amin(-1)).clamp(min=0), rotated.amax(-1).clamp(min=0)
    span = below + above
    scales = torch.where(span.isfinite(), span.clamp(min=_LEAST_SPAN) / 255, torch.nan)
    zero_points = (below / scales).round()
    codes = (rotated / scales[..., None]).round() + zero_points[..., None]
    return codes.nan_to_num(0).clamp(0, 255).to(torch.uint8), scales, zero_points.nan_to_num(0).to(torch.uint8)


def linear(operands: Operands) -> Tensor:
    """float32 holds these whole numbers exactly, and their sums too, up to 2^24."""
    codes, scales, zero_points, weight, weight_scales, bias, dtype, activation, residual = operands
    sums = F.linear(codes.float() - zero_points[..., None], weight.float())
    return epilogue(scaled(sums, scales, weight_scales, bias).to(dtype), activation, residual)


def scaled(sums: Tensor, scales: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
    out = (sums * scales[..., None]).mul_(weight_scales)
    return out if bias is None else out.add_(bias)


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`[N, K]` floats as int8 `[N, P]`, and a scale for each row."""
    rotated = rotate(weight)
    scales = rotated.abs().amax(-1).clamp(min=_LEAST_SPAN) / 127
    return rotated.div_(scales[:, None]).round_().nan_to_num_(0).to(torch.int8).contiguous(), scales


def rebuild_weight(weight: Tensor, scales: Tensor, channels: int) -> Tensor:
    return rotation(weight.shape[1], weight.device).undo(weight * scales[:, None], channels)
