"""Write in place where flash-attn does, even if autograd refuses: into a leaf, or a result of `unbind` or `split`.

flash-attn writes behind autograd's back, so only the tensor that it returns has the right gradient. Here a view has it
too, and so has the tensor that it was cut from. A leaf cannot be given it, so a backward pass that uses one raises.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vitops._internals import torch as internals

# A leaf outlives its graphs, and the check of an earlier pass must not judge a later one.
_leaf_checks = WeakTensorKeyDictionary()


def overwritten(x: Tensor, rotate: Callable[[Tensor], Tensor]) -> Tensor:
    """Write `rotate(x)` into `x`, and return a tensor that holds the result and has its gradient.

    With gradients on, `rotate` gets a copy, which it may keep for the tables' gradients or write to.
    """
    source = x.clone() if torch.is_grad_enabled() else x
    if not source.requires_grad or torch.compiler.is_dynamo_compiling() or not internals.base_of(x).is_leaf:
        return _write(x, rotate(source))
    _refuse_other_gradients(x, source)
    values = rotate(source)
    with torch.no_grad(), internals.sparing_sibling_views(x):
        x.copy_(values)
    return values


def _write(x: Tensor, values: Tensor) -> Tensor:
    try:
        return x if values is x else x.copy_(values)
    except RuntimeError:
        if torch.compiler.is_dynamo_compiling():  # Unless it must have one graph, Dynamo then runs this call eagerly.
            raise RuntimeError(
                "in a graph, rotary cannot overwrite a leaf or a result of unbind, chunk or split: pass inplace=False"
            ) from None
    internals.allow_writes_to_view(x)
    with internals.sparing_sibling_views(x):
        return x.copy_(values)


def _refuse_other_gradients(x: Tensor, source: Tensor) -> None:
    """Raise if the part of a leaf that is `x` gets any gradient but the one that comes by way of `source`."""
    leaf = internals.base_of(x)
    layout, part = (leaf.shape, leaf.stride()), (x.shape, x.stride(), x.storage_offset() - leaf.storage_offset())
    by_source: list[Tensor] = []

    def check(grad: Tensor | None) -> None:
        handle.remove()
        if grad is not None:
            found = grad.new_empty_strided(*layout).copy_(grad).as_strided(*part)
            if not torch.allclose(found, sum(by_source, torch.zeros_like(found)), rtol=0, atol=0, equal_nan=True):
                raise RuntimeError(
                    "rotary in place has overwritten a leaf, and this gradient may miss the rotation. Use only the"
                    " tensor that it returns, or pass it a clone"
                )

    source.register_hook(lambda grad: None if grad is None else by_source.append(grad))
    handle = leaf.register_hook(check)
    checks = _leaf_checks.setdefault(leaf, {})
    if part in checks:
        checks[part].remove()
    checks[part] = handle
