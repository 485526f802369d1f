"""Autograd's private names."""

from torch import Tensor


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    base = getattr(x, "_base", None)
    return x if base is None else base
