"""The int8 ops: one rotates and rounds rows, and one multiplies them by weights that were rotated alike."""

from typing import Any

from torch import Tensor

from vitops.kernels.cpu import int8 as kernels
from vitops.meta import int8 as meta
from vitops.ops.library import define


def _round(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    meta.check_round(x)
    return kernels.round_rows(x)


def _fake_round(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    meta.check_round(x)
    return meta.round_outputs(x)


define("int8_round(Tensor x) -> (Tensor codes, Tensor scales, Tensor zero_points)", run=_round, fake=_fake_round)


def _linear(*arguments: Any) -> Tensor:
    meta.check_linear(operands := meta.Operands(*arguments))
    kernels.warn_if_slow(operands.codes.device)
    return kernels.linear(operands)


def _fake_linear(*arguments: Any) -> Tensor:
    meta.check_linear(operands := meta.Operands(*arguments))
    return meta.linear_output(operands)


define(
    "int8_linear(Tensor codes, Tensor scales, Tensor zero_points, Tensor weight, Tensor weight_scales, Tensor? bias, "
    "ScalarType dtype) -> Tensor",
    run=_linear,
    fake=_fake_linear,
)
