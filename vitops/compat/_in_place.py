"""Write in place where flash-attn does, even if autograd refuses: into a leaf, or a result of `unbind` or `split`.

flash-attn writes behind autograd's back, so only the tensor that it returns has the right gradient. Here a view has it
too. A leaf, and the tensor that a view was cut from, cannot be given it, so a backward pass from those raises.
"""

from contextlib import suppress

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vitops._internals.torch import base_of

# A leaf outlives its graphs, and the check of an earlier pass must not judge a later one.
_leaf_checks = WeakTensorKeyDictionary()


def overwritten(x: Tensor, values: Tensor) -> Tensor:
    """Write `values` into `x`, and return a tensor that holds them and has their gradient."""
    if not values.requires_grad:
        return x.copy_(values)
    try:
        return x.copy_(values)
    except RuntimeError:
        # `data` shares no version counter with x's sibling views, which autograd would refuse after a write.
        written = x.data.copy_(values)
    if (base := base_of(x)).requires_grad:
        _refuse_gradients_that_bypass(written, base)
    if not (x.is_leaf and x.requires_grad):  # Such a leaf must stay one, to receive its gradient.
        with suppress(RuntimeError):  # Something else holds x.
            torch.utils.swap_tensors(x, written)
            return x
    torch.autograd.graph.increment_version(x)  # An op that has saved x for its own gradient will now raise.
    return written


def _refuse_gradients_that_bypass(written: Tensor, base: Tensor) -> None:
    """Raise if a backward pass reaches the written part of `base` without having passed through `written`."""
    layout = base.shape, base.stride()
    part = written.shape, written.stride(), written.storage_offset() - base.storage_offset()

    def check(grad: Tensor | None) -> None:
        handle.remove()
        if grad is not None and grad.new_empty_strided(*layout).copy_(grad).as_strided(*part).any():
            raise RuntimeError(
                "rotary in place has overwritten a leaf, or a view that autograd may not write, and this gradient"
                " would miss the rotation. Use the tensor that it returns, or pass it a clone"
            )

    handle = base.register_hook(check)
    written.register_hook(lambda _: handle.remove())
    if base.is_leaf:
        if base in _leaf_checks:
            _leaf_checks[base].remove()
        _leaf_checks[base] = handle
