"""Finds rotary tables that are twice as wide as ours, as transformers' are.

Their shape gives them away only if they are wider than the head. In a model that rotates half of each head or less
they fit, and would turn the wrong channels.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from vitops._internals.torch import assert_on_device, in_func_transform
from vitops.meta.checks import has_values

_in_func_transform = in_func_transform.or_else(bool)
# On a GPU the check is ten launches, and every block passes the same tables. So it runs once for each.
_checked_shapes: WeakKeyDictionary[torch.UntypedStorage, torch.Size] = WeakKeyDictionary()
_MESSAGE = (
    "cos and sin hold one column for each pair of channels, but these repeat themselves, as transformers' full-width "
    "tables do. If their halves are equal, pass `cos.chunk(2, dim=-1)[0]`. If their neighbours are, pass "
    "`cos[..., ::2]` with interleaved=True. Do likewise for sin. If you mean them as they are, as when every position "
    "lies on a diagonal, call torch.ops.vitops."
)


def refuse(op_name: str, cos: Tensor, sin: Tensor) -> None:
    """For the wrappers, once the op has checked the shapes. It never waits for a device or breaks a graph."""
    if sin.shape[-1] % 2 or _in_func_transform() or torch.jit.is_tracing() or _is_wrapped(cos) or _is_wrapped(sin):
        return
    if torch.compiler.is_compiling():
        assert_on_device(~_repeat_themselves(cos, sin), _MESSAGE + op_name)
    elif not (_is_plain(cos) and _is_plain(sin) and has_values(sin) and sin.numel()):
        return
    elif sin.is_cpu:
        # One row is enough to clear nearly all tables, at a cost that does not grow with the tokens.
        last = sin[(-1,) * (sin.dim() - 1)].tolist()
        may_repeat = last[: len(last) // 2] == last[len(last) // 2 :] or last[::2] == last[1::2]
        if may_repeat and _repeat_themselves(cos, sin):
            raise ValueError(_MESSAGE + op_name)
    elif _checked_shapes.get(sin.untyped_storage()) != sin.shape:
        assert_on_device(~_repeat_themselves(cos, sin), _MESSAGE + op_name)
        _checked_shapes[sin.untyped_storage()] = sin.shape


def _repeat_themselves(cos: Tensor, sin: Tensor) -> Tensor:
    rows, half = torch.stack((cos.detach(), sin.detach()), -2).flatten(0, -3), sin.shape[-1] // 2
    halves, neighbours = rows.unflatten(-1, (2, half)).unbind(-2), rows.unflatten(-1, (half, 2)).unbind(-1)
    repeat = torch.eq(*halves).all() | torch.eq(*neighbours).all()
    return repeat & (rows != rows.roll(1, 0)).any()  # One position can repeat by chance.


def _is_plain(table: Tensor) -> bool:
    return type(table) in (Tensor, nn.Parameter)


def _is_wrapped(table: Tensor) -> bool:
    """As a DTensor is, for which to compare values may need other ranks."""
    return not _is_plain(table) and hasattr(table, "__tensor_flatten__")
