"""Arguments and outputs of the rotary ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitops.meta.checks import check_alike, check_device, check_float, check_shape


def check_rotary(name: str, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    x_shape, table_shape = x.shape, cos.shape
    if len(x_shape) < 3 or x_shape[-2] == 0:
        raise ValueError(f"{name} must be [..., tokens, heads > 0, head size], got shape {list(x_shape)}")
    check_float(name, x)
    check_float("cos", cos)
    check_device("cos", cos, name, x)
    check_alike("sin", sin, "cos", cos)
    check_shape("sin", sin, table_shape)
    if not 2 <= len(table_shape) < len(x_shape) or table_shape[-2] != x_shape[-3]:
        wanted = ", ".join(map(str, [*x_shape[:-2], "pairs"]))
        raise ValueError(
            f"cos and sin must be [..., tokens, pairs], so [{wanted}] for {name} of shape {list(x_shape)}, "
            f"got {list(table_shape)}"
        )
    for dim in range(3, len(table_shape) + 1):
        if table_shape[-dim] != x_shape[-dim - 1] and table_shape[-dim] != 1:
            raise ValueError(
                f"cos and sin's batch sizes must broadcast to {name}'s, {list(x_shape[:-3])}, "
                f"got {list(table_shape[:-2])}"
            )
    if 2 * table_shape[-1] > x_shape[-1]:
        raise ValueError(
            f"cos and sin hold one column per pair of channels, at most {x_shape[-1] // 2} for a head size of "
            f"{x_shape[-1]}, got {table_shape[-1]}: if the tables are full width, pass half"
        )


def check_rotary_pair(q_name: str, q: Tensor, k_name: str, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_rotary(q_name, q, cos, sin)
    check_alike(k_name, k, q_name, q)
    if k.dim() != q.dim() or k.shape[:-2] != q.shape[:-2] or k.shape[-1] != q.shape[-1] or k.shape[-2] == 0:
        raise ValueError(
            f"{k_name} may differ from {q_name}, {list(q.shape)}, only in heads (> 0), got {list(k.shape)}"
        )


def check_rotary_backward(grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor) -> None:
    check_rotary("grad", grad, cos, sin)
    _check_input("x", x, "grad", grad)


def check_rotary_pair_backward(
    grad_q: Tensor, grad_k: Tensor, q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor
) -> None:
    check_rotary_pair("grad_q", grad_q, "grad_k", grad_k, cos, sin)
    if (q is None) != (k is None):
        raise ValueError(f"q and k must be given together, got {'k' if q is None else 'q'} alone")
    _check_input("q", q, "grad_q", grad_q)
    _check_input("k", k, "grad_k", grad_k)


def _check_input(name: str, x: Tensor | None, grad_name: str, grad: Tensor) -> None:
    """The forward's input, which a backward op takes only when the tables need gradients."""
    if x is not None:
        check_alike(name, x, grad_name, grad)
        check_shape(name, x, grad.shape)


def rotary_outputs(xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """One uninitialised result for each of `xs`."""
    return tuple([torch.empty_like(x, memory_format=torch.contiguous_format) for x in xs])


def table_gradients(cos: Tensor, wanted: bool) -> tuple[Tensor, Tensor]:
    """Uninitialised `grad_cos` and `grad_sin`; empty where they are not wanted."""
    shape = cos.shape if wanted else (0,)
    return cos.new_empty(shape), cos.new_empty(shape)
