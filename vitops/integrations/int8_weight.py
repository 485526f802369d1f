"""An int8 layer's weight. Whatever reads it gets the rounded floats, and a write takes effect whole or raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals import torch as internals
from vitops.kernels import int8 as kernels
from vitops.meta.int8 import rotated_width

FORMAT = 1  # of a pickled weight, and of a checkpoint
_SCALE_BYTES = 4

_IS_READ_ONLY = (
    "the weight of an int8 layer cannot be changed in place, as merging an adapter does: do that before "
    "vitops.quantize or after vitops.dequantize, or replace the whole weight with copy_ or load_state_dict"
)
_HAS_NO_FLOATS = (
    "the weight of an int8 layer has no floats in memory: save it with torch.save or save_pretrained, "
    "take a copy of its values with .data, or call vitops.dequantize first"
)
aten = torch.ops.aten


@contextmanager
def without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


class _Guarded(Tensor):
    """Each op runs on `floats()`. A write to those would be lost, so it raises, through a view too."""

    def floats(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, tree = kwargs or {}, internals.pytree.get()
        if (out := func.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode skips this step.
            return out
        if func is aten.detach_.default:
            return args[0]
        if args and isinstance(args[0], _Guarded) and (out := args[0]._own(func, args, kwargs)) is not None:
            return out
        if any(isinstance(x, _Guarded) for x in tree.tree_leaves(internals.written_by(func, args, kwargs))):
            raise RuntimeError(_IS_READ_ONLY)
        with torch.inference_mode(False), torch.no_grad():  # Autograd refuses an inference tensor as a view.
            args, kwargs = tree.tree_map_only(_Guarded, lambda x: x.floats(), (args, kwargs))
            if func.is_view:
                return tree.tree_map_only(Tensor, _Values.of, func(*args, **kwargs))
        return func(*args, **kwargs)

    def _own(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of an op that does not go through `floats()`."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.floats().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        array.flags.writeable = False
        return array


class _Values(_Guarded):
    """A copy of a weight's floats, in real memory: `other.data = weight.data` takes that with no op."""

    whole: "Int8Weight | None" = None  # the weight, if this is its `.data`

    @staticmethod
    def of(floats: Tensor, whole: "Int8Weight | None" = None) -> Tensor:
        if type(floats) is not Tensor:  # A tracer's.
            return floats
        values = floats.as_subclass(_Values)
        values.whole = whole
        return values

    def floats(self) -> Tensor:
        plain = torch.empty(0, dtype=self.dtype, device=self.device)
        return plain.set_(self.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def _own(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        if func is aten.copy_.default and self.whole is not None:
            self.whole.copy_(args[1])
            self.floats().copy_(self.whole.floats())
            return self
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.floats().clone()


class Int8Weight(_Guarded, nn.Parameter):
    """`[N, K]` floats, held as `[N, P]` rotated codes and a scale for each row. It never requires a gradient."""

    codes: Tensor
    scales: Tensor

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "Int8Weight":
        """Rounds `data`. Loaders such as accelerate's make a parameter by calling its class so."""
        if isinstance(data, _Values):
            data = data.floats() if data.whole is None else data.whole
        if isinstance(data, Int8Weight):
            return data.with_parts(data.codes, data.scales)
        with without_autocast(), torch.inference_mode(False):
            return cls.of(*kernels.round_weight(data.detach()), data.shape[1], data.dtype)

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, channels: int, dtype: torch.dtype) -> "Int8Weight":
        with torch.inference_mode(False):
            weight: Int8Weight = internals.wrapper_tensor(cls, (codes.shape[0], channels), dtype, codes, _HAS_NO_FLOATS)
            weight.codes, weight.scales = (x.clone() if x.is_inference() else x for x in (codes, scales))
        return weight

    @classmethod
    def of_rows(cls, rows: Tensor, channels: int, dtype: torch.dtype) -> "Int8Weight":
        codes, scales = rows[:, :-_SCALE_BYTES].clone(), rows[:, -_SCALE_BYTES:].clone().view(torch.float32)
        return cls.of(codes, scales.flatten(), channels, dtype)

    def as_rows(self) -> Tensor:
        """As a checkpoint holds it: each row's codes, then the bytes of its scale. No float layer has that shape."""
        return torch.cat([self.codes, self.scales[:, None].view(torch.int8)], dim=1)

    def with_parts(self, codes: Tensor, scales: Tensor, dtype: torch.dtype | None = None) -> "Int8Weight":
        return Int8Weight.of(codes, scales, self.shape[1], dtype or self.dtype)

    def floats(self) -> Tensor:
        with without_autocast():
            return kernels.rebuild_weight(self.codes, self.scales, self.shape[1]).to(self.dtype).contiguous()

    def _own(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        if func in (aten.detach.default, aten.alias.default):
            return Int8Weight(self)
        if func is aten.copy_.default:
            source = args[1] if args[1].shape == self.shape else args[1].expand(self.shape)
            rounded = self._successor(source)
            self.codes.copy_(rounded.codes)
            self.scales.copy_(rounded.scales)
            return self
        dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
        if func in (aten.clone.default, internals.cast_op.get()) and dtype.is_floating_point:
            return self.with_parts(self.codes.to(device, copy=True), self.scales.to(device, copy=True), dtype)
        return None

    def _successor(self, values: Tensor) -> "Int8Weight":
        """`values` in int8. If they are this weight's own, as after a cast, they are not rounded a second time."""
        if (
            type(values) in (Tensor, nn.Parameter)
            and values.shape == self.shape
            and not (values.is_meta or self.is_meta)
        ):
            own = self.floats().to(values.device)
            if torch.equal(own.to(values.dtype), values):
                return self.with_parts(self.codes.to(values.device), self.scales.to(values.device), values.dtype)
        return Int8Weight(values)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        with torch.inference_mode(False):
            return _Values.of(self.floats(), Int8Weight(self))

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.dim() != 2 or not values.is_floating_point():
            raise RuntimeError(
                f"the weight of an int8 layer takes [N, K] floats, got {values.dtype} {list(values.shape)}"
            )
        rounded = self._successor(values)
        Tensor.data.__set__(self, rounded)  # type: ignore[attr-defined]
        self.codes, self.scales = rounded.codes, rounded.scales

    # Programs unfreeze a whole model at once, so this does not raise.
    requires_grad = property(lambda self: False, lambda self, value: None)  # type: ignore[assignment]

    def requires_grad_(self, mode: bool = True) -> "Int8Weight":
        return self

    def data_ptr(self) -> int:
        raise RuntimeError(_HAS_NO_FLOATS)

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def share_memory_(self) -> "Int8Weight":
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return stored_weight, (FORMAT, self.codes, self.scales, self.shape[1], self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, size: Any, stride: Any) -> "Int8Weight":
        return Int8Weight.of(parts["codes"], parts["scales"], size[1], dtype)


def check_format(number: object) -> None:
    if number != FORMAT:
        raise ValueError(f"these int8 weights are in format {number!r}, and this vitops reads {FORMAT}: upgrade vitops")


def stored_weight(number: int, codes: Tensor, scales: Tensor, channels: int, dtype: torch.dtype) -> Int8Weight:
    """Pickles name this function."""
    check_format(number)
    found = codes.dtype, codes.shape, scales.dtype, scales.dim()
    if found != (torch.int8, (scales.numel(), rotated_width(channels)), torch.float32, 1):
        raise ValueError(f"an int8 weight of {channels} channels is damaged: its codes and scales are {found}")
    return Int8Weight.of(codes, scales, channels, dtype)


def shape_as_rows(layer: nn.Linear) -> tuple[int, int]:
    return layer.out_features, rotated_width(layer.in_features) + _SCALE_BYTES


def is_int8(module: nn.Module) -> bool:
    return type(internals.own_parameters(module).get("weight")) is Int8Weight


torch.serialization.add_safe_globals([stored_weight])
