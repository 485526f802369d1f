"""`linear` and its backward op."""

from typing import Any

import torch
from torch import Tensor

from vitops.kernels import linear as reference
from vitops.kernels.choice.registry import forced_name
from vitops.kernels.cpu import linear as kernels
from vitops.kernels.cpu.abi import linear_of_few
from vitops.kernels.cpu.products import has_step_kernels
from vitops.meta import linear as meta
from vitops.ops.autocast import to_active_dtype
from vitops.ops.autograd import Derivative
from vitops.ops.direct import is_profiled, is_unobserved
from vitops.ops.library import define


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(F.linear(x, weight, bias)) + residual`, on the fastest product that the processor has.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`. No copy of it is kept.
        bias: `[N]`.
        activation: "gelu", "gelu_tanh", "quick_gelu" or "silu".
        residual: `[..., N]`, in the output's dtype. Under autocast it may have another, as in a sum.
    """
    if activation is None and residual is None and (out := step_product(x, weight, bias)) is not None:
        return out
    if is_cast := not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type):
        x, weight, bias = to_active_dtype(x), to_active_dtype(weight), None if bias is None else to_active_dtype(bias)
    if is_training := torch.is_grad_enabled():
        # `F.linear` saves a copy of such an x, so a program may write to it afterwards.
        x = x.contiguous() if x.dim() > 2 else x
        is_training = any(each is not None and each.requires_grad for each in (x, weight, bias))
    # To differentiate a fused activation would take the product a second time.
    if (is_training and activation is not None) or (is_cast and residual is not None):
        out = _op(x, weight, bias)
        meta.check_epilogue(
            activation, residual, out.shape, residual.dtype if is_cast and residual is not None else out.dtype, weight
        )
        return reference.epilogue(out, activation, residual)
    return _op(x, weight, bias, activation, residual)  # type: ignore[no-any-return]


def step_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None = None, channels: int | None = None
) -> Tensor | None:
    """The product of a few tokens, straight from the kernel. None for a call that an op must take, check or refuse.

    With `scales`, the weight is int8, for this many channels.
    """
    if not is_unobserved(x, weight, bias) or is_profiled() or forced_name() or not has_step_kernels():
        return None
    try:
        return linear_of_few(x, weight, bias, scales, channels or weight.shape[1])
    except (RuntimeError, ValueError, IndexError, ZeroDivisionError):  # It is sparse or nested, or of no usable shape.
        return None


def _linear(*arguments: Any) -> Tensor:
    meta.check_linear(*arguments)
    return kernels.linear(*arguments)


def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    meta.check_linear(x, weight, *rest)
    return meta.linear_output(x, weight)


def _composed_linear(*arguments: Any) -> Tensor:
    meta.check_linear(*arguments)
    return reference.linear(*arguments)


def _save(arguments: dict[str, Any], out: Tensor, wanted: set[str]) -> dict[str, Any]:
    x, weight, bias, activation, _ = arguments.values()
    if activation is None:  # Each operand serves only the other's gradient.
        x, weight, bias = x if "weight" in wanted else None, weight if "x" in wanted else None, None
    return {"x": x, "weight": weight, "bias": bias, "activation": activation, "wanted": wanted}


def _gradients(grad: Tensor, x: Any, weight: Any, bias: Any, activation: str | None, wanted: set[str]) -> Any:
    inner = grad if activation is None else reference.activation_gradient(activation, grad, _op(x, weight, bias))
    x, weight = x if "weight" in wanted else None, weight if "x" in wanted else None
    return *_backward_op(inner, x, weight, "bias" in wanted), None, grad


def _backward(grad: Tensor, x: Tensor | None, weight: Tensor | None, bias_grad: bool = False) -> Any:
    meta.check_linear_backward(grad, x, weight)
    return reference.gradients(kernels.linear, grad, x, weight, bias_grad)


def _fake_backward(grad: Tensor, x: Tensor | None, weight: Tensor | None, bias_grad: bool = False) -> Any:
    meta.check_linear_backward(grad, x, weight)
    return meta.linear_gradients(grad, x, weight, bias_grad)


def _composed_backward(grad: Tensor, x: Tensor | None, weight: Tensor | None, bias_grad: bool = False) -> Any:
    meta.check_linear_backward(grad, x, weight)
    return reference.gradients(reference.linear, grad, x, weight, bias_grad)


def _second_gradients(
    by_x: Any, by_weight: Any, by_bias: Any, grad: Tensor, x: Any, weight: Any, bias_grad: bool
) -> Any:
    """The first three are the gradients of `linear_backward`'s outputs. Those of its empty ones mean nothing."""
    by_x, by_weight = None if weight is None else by_x, None if x is None else by_weight
    terms = [
        _op(left, right) for left, right in ((by_x, weight), (x, by_weight)) if left is not None and right is not None
    ]
    terms += [by_bias.expand(grad.shape)] if bias_grad and by_bias is not None else []
    grad_x, grad_weight, _ = _backward_op(grad, by_x, by_weight)
    return (
        sum(terms[1:], terms[0]) if terms else None,
        None if by_weight is None else grad_x,
        None if by_x is None else grad_weight,
    )


_backward_op = define(
    "linear_backward(Tensor grad, Tensor? x, Tensor? weight, bool bias_grad=False)"
    " -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias)",
    run=_backward,
    fake=_fake_backward,
    derivative=Derivative(lambda arguments, outputs, wanted: arguments, _second_gradients),
    composed=_composed_backward,
)
_op = define(
    "linear(Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None) -> Tensor",
    run=_linear,
    fake=_fake_linear,
    derivative=Derivative(_save, _gradients),
    composed=_composed_linear,
)
