"""Arguments and outputs of `linear`. `K` counts a row's channels, and `N` the outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitops.meta.checks import check_alike, check_device, check_float, check_shape

ACTIVATIONS = None, "gelu", "gelu_tanh", "quick_gelu", "silu"  # in the order of their numbers in csrc/abi.h


def check_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> None:
    shape, weight_shape = x.shape, weight.shape
    if not shape or len(weight_shape) != 2 or shape[-1] != weight_shape[1]:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(shape)} and {list(weight_shape)}")
    check_float("x", x)
    check_alike("weight", weight, "x", x)
    if bias is not None:
        check_alike("bias", bias, "x", x)
        check_shape("bias", bias, weight_shape[:1])
    if activation is not None or residual is not None:
        check_epilogue(activation, residual, (*shape[:-1], weight_shape[0]), x.dtype, weight)


def check_epilogue(
    activation: str | None, residual: Tensor | None, shape: Sequence[int], dtype: torch.dtype, weight: Tensor
) -> None:
    """`shape` and `dtype` are the output's."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, got {activation!r}")
    if residual is not None:
        if residual.dtype != dtype:
            raise TypeError(f"residual must have the output's dtype, {dtype}, got {residual.dtype}")
        check_device("residual", residual, "weight", weight)
        check_shape("residual", residual, shape)


def linear_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def check_linear_backward(grad: Tensor, x: Tensor | None, weight: Tensor | None) -> None:
    check_float("grad", grad)
    if grad.dim() == 0:
        raise ValueError("grad must be [..., N], got no dimensions")
    if x is not None:
        check_alike("x", x, "grad", grad)
        if x.dim() != grad.dim() or x.shape[:-1] != grad.shape[:-1]:
            raise ValueError(f"x must have grad's rows, {list(grad.shape[:-1])}, got shape {list(x.shape)}")
    if weight is not None:
        check_alike("weight", weight, "grad", grad)
        if weight.dim() != 2 or weight.shape[0] != grad.shape[-1]:
            raise ValueError(f"weight must be [{grad.shape[-1]}, K], got shape {list(weight.shape)}")


def linear_gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, bias_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Uninitialised `grad_x`, `grad_weight` and `grad_bias`; empty where they are not wanted."""
    *rows, outputs = grad.shape
    return (
        grad.new_empty(0 if weight is None else (*rows, weight.shape[1])),
        grad.new_empty(0 if x is None else (outputs, x.shape[-1])),
        grad.new_empty(outputs if bias_grad else 0),
    )
