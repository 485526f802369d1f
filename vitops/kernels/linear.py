"""A linear layer and its gradients in plain PyTorch, for any device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_QUICK_GELU = 1.702

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(_QUICK_GELU * x),
    "silu": F.silu,
}


def activation_probe() -> Tensor:
    return torch.linspace(-20, 20, 801, dtype=torch.float64, device="cpu")


def name_of_activation(values: Tensor) -> str | None:
    """Of the one that gives these values for `activation_probe()`."""
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(values, activation(activation_probe()), rtol=1e-8, atol=1e-8):
            return name
    return None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    return epilogue(F.linear(x, weight, bias), activation, residual)


def epilogue(out: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    out = out if activation is None else ACTIVATIONS[activation](out)
    return (out if residual is None else out + residual).contiguous()


def gradients(
    product: Callable[[Tensor, Tensor], Tensor],
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias_grad: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of x, the weight and the bias, each empty unless it is asked for. `product` stands for `F.linear`."""
    count = grad.shape[:-1].numel()
    rows = grad.reshape(count, grad.shape[-1])
    return (
        grad.new_empty(0) if weight is None else product(rows, weight.T).view(*grad.shape[:-1], weight.shape[1]),
        grad.new_empty(0) if x is None else product(rows.T, x.reshape(count, x.shape[-1]).T),
        rows.sum(0) if bias_grad else grad.new_empty(0),
    )


def activation_gradient(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    """`x` is what the activation was given."""
    if activation in ("gelu", "gelu_tanh"):
        approximate = "none" if activation == "gelu" else "tanh"
        return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)  # type: ignore[no-any-return]
    scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * (1 if activation == "silu" else _QUICK_GELU)
    gate = scaled.sigmoid()
    return (grad * gate * (1 + scaled * (1 - gate))).to(x.dtype)
