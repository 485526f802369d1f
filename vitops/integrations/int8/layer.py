"""The int8 linear layer. Pickled models name its class."""

import inspect
import warnings
from functools import cache
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.torch import own_parameters
from vitops.integrations import overrides
from vitops.integrations.int8_weight import Int8Weight, is_int8, shape_as_rows
from vitops.integrations.linear_layers import fastest_linear
from vitops.integrations.watching import ANY_MODE, is_traced, why_watched
from vitops.kernels import int8 as kernels
from vitops.ops.autocast import active_dtype
from vitops.ops.linear import step_product


def product(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = bias if bias is None or bias.dtype == dtype else bias.to(dtype)
    out: Tensor = torch.ops.vitops.int8_linear.default(
        *torch.ops.vitops.int8_round.default(x), codes, scales, bias, dtype
    )
    return out


def _input_gradient(grad: Tensor, codes: Tensor, scales: Tensor, channels: int) -> Tensor:
    """It rotates the weights back or the result, whichever is smaller."""
    is_plain = not is_traced(grad) and not why_watched(ANY_MODE)
    dtype = grad.dtype if grad.dtype == torch.bfloat16 else torch.float32  # A scaled float16 would underflow.
    rotation = (_kept_rotation if is_plain else _rotation)(codes.shape[1], codes.device, dtype)
    if not is_plain or grad.numel() >= len(scales) ** 2:
        weight = rotation.undo(codes.to(dtype), channels) * scales[:, None].to(dtype)
        return fastest_linear(grad.to(dtype), weight.T, None)
    return rotation.undo(fastest_linear(grad * scales.to(dtype), codes.to(dtype).T, None), channels)


def _rotation(width: int, device: torch.device, dtype: torch.dtype) -> kernels.Rotation:
    return kernels.Rotation(*(each.to(dtype) for each in kernels.rotation(width, device)))


# To make one takes longer than a small layer's whole backward pass. It is a few kilobytes for each width.
_kept_rotation = cache(torch.inference_mode(False)(_rotation))


class _ThroughRounding(torch.autograd.Function):
    """The gradients of a float layer that has the rounded weights. The weights themselves get none."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return product(x, codes, scales, bias, dtype)

    # `apply` asks for this in every call.
    forward.__func__.__signature__ = inspect.signature(forward.__func__)  # type: ignore[attr-defined]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.channels = inputs[0].shape[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (codes, scales), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = _input_gradient(grad, codes, scales, ctx.channels) if needs[0] else None
        return grad_x, None, None, grad.sum_to_size(scales.shape) if needs[3] else None, None


@torch.compiler.assume_constant_result  # Dynamo then runs this function, and does not trace it.
def _warn_of_training() -> None:
    _warn_once()


@cache
def _warn_once() -> None:
    warnings.warn("vitops: training leaves the int8 weights as they are, because they get no gradient", stacklevel=1)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, is_training: bool = False) -> Tensor:
    if not isinstance(weight, Int8Weight):  # A program may have put floats in the weight's place.
        return F.linear(x, weight, bias)
    if (out := step_product(x, weight.codes, bias, weight.scales, weight.shape[1])) is not None:
        return out
    if x.is_nested:
        return F.linear(x, weight, bias)
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"this layer takes {weight.shape[1]} channels, got an input of {list(x.shape)}")
    arguments = x, weight.codes, weight.scales, bias, active_dtype(x)
    if not torch.is_grad_enabled() or not (x.requires_grad or (bias is not None and bias.requires_grad)):
        return product(*arguments)
    if is_training:
        _warn_of_training()
    return _ThroughRounding.apply(*arguments)  # type: ignore[no-any-return]


torch.fx.wrap(multiply)


class Int8Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return multiply(input, self.weight, self.bias, self.training)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`to` and its kin come here. They would swap a subclass in place, which fails once it has been compiled."""
        if not is_int8(self):
            return super()._apply(fn, recurse)
        weight, moved = self.weight, fn(self.weight)
        try:
            weight.data = moved  # As in stock, it stays the same parameter where it can.
        except RuntimeError:
            weight = Int8Weight(moved)
        own_parameters(self)["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            own_parameters(self)["weight"] = weight

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "like_weight"):  # The first format of pickles held the weight as three buffers.
            parts: Any = self.codes, self.scales, self.in_features, self.like_weight.dtype
            bias = self.bias
            del self.codes, self.scales, self.like_weight, self.notices, self.bias
            self.weight, self.bias = Int8Weight.of(*parts), bias

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:  # type: ignore[override]
        was_int8, rows = is_int8(self), state_dict.get(key := f"{prefix}weight")
        # Trainer reads a checkpoint's file itself.
        if isinstance(rows, Tensor) and (rows.dtype, rows.shape) == (torch.int8, shape_as_rows(self)):
            state_dict[key] = Int8Weight.of_rows(rows, self.in_features, self.weight.dtype)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if was_int8 and not is_int8(self):  # With `assign=True`, floats are rounded as they are without it.
            set_weight(self, Int8Weight(self.weight))


def set_weight(layer: nn.Linear, weight: Tensor) -> None:
    """Make the layer int8 or float, as `weight` is. It stays the same object, so its hooks stay too."""
    if isinstance(weight, Int8Weight):
        overrides.restore(layer)
        layer.__class__ = Int8Linear
        own_parameters(layer)["weight"] = weight
    else:
        own_parameters(layer)["weight"] = weight
        layer.__class__ = nn.Linear
