"""`rotary`, `rotary_qk` and their backward ops."""

from typing import Any

import torch
from torch import Tensor

from vitops.kernels import dispatch
from vitops.meta import rotary as meta
from vitops.ops import full_width
from vitops.ops.autograd import Derivative
from vitops.ops.library import define


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate `x`, `[..., T, H, D]`, by tables of shape `[..., T, R/2]`. The last D - R channels pass through.

    Channel i pairs with channel i + R/2, or with its neighbour if `interleaved`.
    """
    out: Tensor = torch.ops.vitops.rotary.default(x, cos, sin, interleaved)
    full_width.refuse("rotary", cos, sin)
    return out


def rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """`rotary` on `q` and `k` in one call. They may differ in their number of heads."""
    rotated: tuple[Tensor, Tensor] = torch.ops.vitops.rotary_qk.default(q, k, cos, sin, interleaved)
    full_width.refuse("rotary_qk", cos, sin)
    return rotated


def _save(arguments: dict[str, Any], outputs: Any, wanted: set[str]) -> dict[str, Any]:
    # Only the tables' gradients depend on the inputs, which are large.
    unused = set() if wanted & {"cos", "sin"} else {"x", "q", "k"}
    return {name: None if name in unused else value for name, value in arguments.items()}


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    meta.check_rotary("x", x, cos, sin)
    return dispatch.rotary([x], cos, sin, interleaved)[0]


def _fake_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    meta.check_rotary("x", x, cos, sin)
    return meta.rotary_outputs([x])[0]


def _backward(grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Any:
    meta.check_rotary_backward(grad, x, cos, sin)
    return dispatch.rotary_backward([grad], None if x is None else [x], cos, sin, interleaved)


def _fake_backward(grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Any:
    meta.check_rotary_backward(grad, x, cos, sin)
    return *meta.rotary_outputs([grad]), *meta.table_gradients(cos, x is not None)


_rotary_backward = define(
    "rotary_backward(Tensor grad, Tensor? x, Tensor cos, Tensor sin, bool interleaved=False)"
    " -> (Tensor grad_x, Tensor grad_cos, Tensor grad_sin)",
    run=_backward,
    fake=_fake_backward,
)
define(
    "rotary(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
    run=_rotary,
    fake=_fake_rotary,
    derivative=Derivative(_save, _rotary_backward),
)


def _rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Any:
    meta.check_rotary_pair("q", q, "k", k, cos, sin)
    return dispatch.rotary([q, k], cos, sin, interleaved)


def _fake_rotary_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Any:
    meta.check_rotary_pair("q", q, "k", k, cos, sin)
    return meta.rotary_outputs([q, k])


def _qk_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
) -> Any:
    meta.check_rotary_pair_backward(grad_q, grad_k, q, k, cos, sin)
    return dispatch.rotary_backward([grad_q, grad_k], None if q is None or k is None else [q, k], cos, sin, interleaved)


def _fake_qk_backward(
    grad_q: Tensor, grad_k: Tensor, q: Tensor | None, k: Tensor | None, cos: Tensor, sin: Tensor, *_: Any
) -> Any:
    meta.check_rotary_pair_backward(grad_q, grad_k, q, k, cos, sin)
    return *meta.rotary_outputs([grad_q, grad_k]), *meta.table_gradients(cos, q is not None)


def _qk_gradients(
    grad_q: Tensor | None, grad_k: Tensor | None, q: Tensor | None, k: Tensor | None, **tables: Any
) -> Any:
    if grad_k is None:
        grad_q, *table_grads = _rotary_backward(grad_q, q, **tables)
    elif grad_q is None:
        grad_k, *table_grads = _rotary_backward(grad_k, k, **tables)
    else:
        grad_q, grad_k, *table_grads = _rotary_qk_backward(grad_q, grad_k, q, k, **tables)
    return grad_q, grad_k, *table_grads


_rotary_qk_backward = define(
    "rotary_qk_backward(Tensor grad_q, Tensor grad_k, Tensor? q, Tensor? k, Tensor cos, Tensor sin,"
    " bool interleaved=False)"
    " -> (Tensor grad_q_input, Tensor grad_k_input, Tensor grad_cos, Tensor grad_sin)",
    run=_qk_backward,
    fake=_fake_qk_backward,
)
define(
    "rotary_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor, Tensor)",
    run=_rotary_qk,
    fake=_fake_rotary_qk,
    derivative=Derivative(_save, _qk_gradients),
)
