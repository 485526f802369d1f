"""The int8 linear layer. Pickled models name its class and its attributes, so those stay as they are."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops.integrations import overrides
from vitops.integrations.int8.weight import IS_READ_ONLY, ReadOnlyWeight
from vitops.integrations.linear_layers import fastest_linear
from vitops.integrations.notices import Notices
from vitops.integrations.watching import ANY_MODE, is_traced, why_watched
from vitops.kernels import int8 as kernels


@contextmanager
def without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


class Rounded(NamedTuple):
    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(weight: Tensor) -> "Rounded":
        with without_autocast(), torch.inference_mode(False):
            return Rounded(*kernels.round_weight(weight.detach()))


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


class Int8Linear(nn.Linear):
    codes: Tensor
    scales: Tensor
    like_weight: Tensor  # empty, and has the dtype that the weight would have
    notices: Notices

    @classmethod
    def take_over(cls, layer: nn.Linear, rounded: Rounded, notices: Notices) -> None:
        """Change the layer's class, so that its hooks and every reference to it stay."""
        overrides.restore(layer)
        like_weight = layer.weight.detach().new_empty(0)
        del layer.weight
        buffers = {"codes": rounded.codes, "scales": rounded.scales, "like_weight": like_weight}
        for name, buffer in buffers.items():
            layer.register_buffer(name, buffer, persistent=False)
        layer.__class__, vars(layer)["notices"] = cls, notices

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return F.linear(input, self._rebuilt(), self.bias)
        if input.shape[-1] != self.in_features:
            raise ValueError(f"this layer takes {self.in_features} channels, got an input of {list(input.shape)}")
        device, dtype, bias = input.device.type, input.dtype, self.bias
        if dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        arguments = input, self.codes, self.scales, bias, dtype
        if not torch.is_grad_enabled() or not (input.requires_grad or (bias is not None and bias.requires_grad)):
            return product(*arguments)
        if self.training:
            self.notices.give("training leaves the int8 weights as they are", "they get no gradient")
        out: Tensor = _ThroughRounding.apply(*arguments)
        return out

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if is_traced(self.codes):
            return self._rebuilt()
        return ReadOnlyWeight.of(self.like_weight, (self.out_features, self.in_features), self._rebuilt)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(IS_READ_ONLY)
        super().__setattr__(name, value)

    def _rebuilt(self) -> Tensor:
        with without_autocast():
            weight = kernels.rebuild_weight(self.codes, self.scales, self.in_features)
        return weight.to(self.like_weight.dtype).contiguous()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`to` and its kin come here. They may move the codes and the scales, but a cast would spoil them."""
        before = {"codes": self.codes, "scales": self.scales}
        super()._apply(fn, recurse)
        for name, exact in before.items():
            if (after := getattr(self, name)).dtype != exact.dtype:
                setattr(self, name, exact.to(after.device))
        return self

    # torch documents these two as the methods for a subclass to override.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.notices.give(
            "state_dict holds rounded weights",
            "they are copies, rebuilt from the int8 ones: to change those, use load_state_dict",
        )
        destination[f"{prefix}weight"] = self._rebuilt()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(state_dict, prefix, *rest)  # This also runs the hooks, which may rename keys.
        (metadata, _, missing, unexpected, errors), key = rest, f"{prefix}weight"
        unexpected[:] = [each for each in unexpected if each != key]
        weight, shape = state_dict.get(key), (self.out_features, self.in_features)
        if weight is None:
            missing.append(key)
        elif not isinstance(weight, Tensor) or weight.shape != shape:
            errors.append(f"size mismatch for {key}: it must be {list(shape)}, got {getattr(weight, 'shape', weight)}")
        else:
            if metadata.get("assign_to_params_buffers"):
                self.like_weight = weight.detach().new_empty(0)
            self._round(weight.to(self.like_weight.device))

    def _round(self, weight: Tensor) -> None:
        """Weights that are loaded back are not rounded a second time."""
        if weight.is_meta or weight.device != self.codes.device or not torch.equal(weight, self._rebuilt()):
            self.codes, self.scales = Rounded.of(weight)
