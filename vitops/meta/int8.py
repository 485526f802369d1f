"""Arguments and outputs of the int8 ops. `K` counts a row's channels, `P` those of its codes, and `N` the outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from vitops.meta.checks import check_alike, check_device, check_float, check_float_dtype, check_positive, check_shape
from vitops.meta.linear import check_epilogue

# A sum of more products could pass the range of int32.
MAX_CHANNELS = 1 << 16
LEAST_WIDTH = 16  # A narrower layer would grow, since its rows are padded to this.


def rotated_width(channels: int) -> int:
    """The least width that holds the channels and is a power of two, from 16 up, times a number under 16."""
    step = 16
    while 16 * step <= channels:
        step *= 2
    return (channels + step - 1) // step * step


def check_round(x: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None) -> None:
    check_float("x", x)
    if x.dim() == 0:
        raise ValueError("x must be [..., K], got no dimensions")
    check_positive("x's last size", x.shape[-1], MAX_CHANNELS)
    if norm_weight is None and norm_bias is None:
        return
    for name, tensor in (("norm_weight", norm_weight), ("norm_bias", norm_bias)):
        if tensor is None:
            raise ValueError(f"norm_weight and norm_bias must be given together, got no {name}")
        check_alike(name, tensor, "x", x)
        check_shape(name, tensor, x.shape[-1:])


def round_outputs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.shape[:-1]
    codes = x.new_empty((*rows, rotated_width(int(x.shape[-1]))), dtype=torch.uint8)
    return codes, x.new_empty(rows, dtype=torch.float32), x.new_empty(rows, dtype=torch.uint8)


class Operands(NamedTuple):
    """The arguments of `int8_linear`."""

    codes: Tensor
    scales: Tensor
    zero_points: Tensor
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    activation: str | None = None
    residual: Tensor | None = None


def check_linear(operands: Operands) -> None:
    codes, scales, zero_points, weight, weight_scales, bias, dtype, activation, residual = operands
    if codes.dim() == 0 or weight.dim() != 2:
        raise ValueError(f"codes must be [..., P] and weight [N, P], got {list(codes.shape)} and {list(weight.shape)}")
    check_positive("codes' last size", codes.shape[-1], MAX_CHANNELS)
    check_float_dtype("dtype", dtype)
    shape, device = codes.shape, codes.device
    rows, outputs = shape[:-1], weight.shape[:1]
    for name, tensor, wanted, sizes in (
        ("codes", codes, torch.uint8, shape),
        ("scales", scales, torch.float32, rows),
        ("zero_points", zero_points, torch.uint8, rows),
        ("weight", weight, torch.int8, (*outputs, shape[-1])),
        ("weight_scales", weight_scales, torch.float32, outputs),
        ("bias", bias, dtype, outputs),
    ):
        if tensor is None or (tensor.dtype == wanted and tensor.shape == sizes and tensor.device == device):
            continue
        if tensor.dtype != wanted:
            raise TypeError(f"{name} must be {wanted}, got {tensor.dtype}")
        check_shape(name, tensor, sizes)
        check_device(name, tensor, "codes", codes)
    if activation is not None or residual is not None:
        check_epilogue(activation, residual, (*rows, *outputs), dtype, weight)


def linear_output(operands: Operands) -> Tensor:
    return operands.codes.new_empty((*operands.codes.shape[:-1], operands.weight.shape[0]), dtype=operands.dtype)
