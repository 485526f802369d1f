"""What `weight` gives on an int8 layer: floats that are rebuilt only if they are read, and that refuse a write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

IS_READ_ONLY = (
    "the weight of an int8 layer cannot be changed in place, as merging an adapter does: "
    "do that before vitops.quantize, or use load_state_dict"
)
_NEEDS_NO_VALUES = {
    *("dtype", "device", "shape", "size", "ndim", "dim", "numel", "layout", "is_floating_point", "is_complex"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "requires_grad", "requires_grad_", "grad", "element_size"),
}
_ASSIGNMENTS = {"__set__", "__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow"))}


class ReadOnlyWeight(Tensor):
    """Many models read a weight's dtype in every call. And a write to a mere copy would be lost with no error."""

    _read: Callable[[], Tensor]

    @classmethod
    def of(cls, like: Tensor, shape: tuple[int, ...], read: Callable[[], Tensor]) -> "ReadOnlyWeight":
        # Code that goes round `__torch_function__` finds NaN, and not numbers that look right.
        weight = like.new_full((), torch.nan).expand(shape).as_subclass(cls)
        weight._read = read
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (func.__self__.__name__ if name in ("__get__", "__set__") else name) in _NEEDS_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        for written in (kwargs.get("out"), [*args, *kwargs.values()][0] if is_in_place else None):
            _each(_refuse)(written)
        read: list[Tensor] = []

        def values(x: Any) -> Any:
            if isinstance(x, cls):
                read.append(x._read())
            return read[-1] if isinstance(x, cls) else x

        def guarded(x: Any) -> Any:
            is_view = isinstance(x, Tensor) and not x.is_sparse and any(_shares_memory(x, each) for each in read)
            return cls.of(x, x.shape, lambda: x) if is_view and x.is_floating_point() else x

        out = func(*map(_each(values), args), **{key: _each(values)(x) for key, x in kwargs.items()})
        return out if name in ("__reduce_ex__", "__deepcopy__") else _each(guarded)(out)


def _each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: type(x)(map(function, x)) if type(x) in (list, tuple) else function(x)


def _refuse(x: Any) -> None:
    if isinstance(x, ReadOnlyWeight):
        raise RuntimeError(IS_READ_ONLY)


def _shares_memory(x: Tensor, other: Tensor) -> bool:
    return x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
