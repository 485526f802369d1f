"""The int8 ops: one rotates and rounds rows, and one multiplies them by weights that were rotated alike."""

from typing import Any

from torch import Tensor

from vitops.kernels.cpu import int8 as kernels
from vitops.meta import int8 as meta
from vitops.ops.library import define

_Codes = tuple[Tensor, Tensor, Tensor]


def _round(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float | None = None) -> _Codes:
    meta.check_round(x, weight, bias)
    return kernels.round_rows(x, () if weight is None or bias is None else (weight, bias), 1e-5 if eps is None else eps)


def _fake_round(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float | None = None
) -> _Codes:
    meta.check_round(x, weight, bias)
    return meta.round_outputs(x)


define(
    "int8_round(Tensor x, Tensor? norm_weight=None, Tensor? norm_bias=None, float? eps=None)"
    " -> (Tensor codes, Tensor scales, Tensor zero_points)",
    run=_round,
    fake=_fake_round,
)


def _linear(*arguments: Any) -> Tensor:
    meta.check_linear(operands := meta.Operands(*arguments))
    return kernels.linear(operands)


def _fake_linear(*arguments: Any) -> Tensor:
    meta.check_linear(operands := meta.Operands(*arguments))
    return meta.linear_output(operands)


define(
    "int8_linear(Tensor codes, Tensor scales, Tensor zero_points, Tensor weight, Tensor weight_scales, Tensor? bias, "
    "ScalarType dtype, str? activation=None, Tensor? residual=None) -> Tensor",
    run=_linear,
    fake=_fake_linear,
)
