"""What `FlopCounterMode` counts for our ops. As for PyTorch's own attention: the matrix products, masked or not."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vitops.meta.checks import has_values

_COUNTER = "torch.utils.flop_counter"


def _forward(has_tables: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * _scores(has_tables, q, k, rest) * (q.shape[2] + v.shape[2])


def _backward(has_tables: bool, *arguments: Any, **_: Any) -> int:
    """The scores again, then the gradients of the weights, v, q and k."""
    q, k, v, *rest = arguments[4:]
    return 2 * _scores(has_tables, q, k, rest) * (3 * q.shape[2] + 2 * v.shape[2])


def _scores(has_tables: bool, q: Tensor, k: Tensor, after_v: Sequence[Any]) -> int:
    """Over all heads. Offsets with no values count as one segment, which is the most that they could mean."""
    offsets = after_v[2 if has_tables else 0]
    k_offsets = offsets if has_tables or len(after_v) < 2 or after_v[1] is None else after_v[1]
    if not has_values(offsets) or not has_values(k_offsets):
        return q.shape[0] * k.shape[0] * q.shape[1]
    lengths = zip(offsets.diff().tolist(), k_offsets.diff().tolist(), strict=True)
    return int(sum(queries * keys for queries, keys in lengths)) * q.shape[1]


def _cached(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, starts: Tensor | None = None, *_: Any, **__: Any
) -> int:
    keys = int(lengths.sum()) if lengths is not None and has_values(lengths) else k.shape[0] * k.shape[1]
    keys -= int(starts.sum()) if starts is not None and has_values(starts) else 0
    return 2 * keys * q.shape[1] * q.shape[2] * (q.shape[3] + v.shape[3])


def _int8_linear(codes: Tensor, scales: Tensor, zero_points: Tensor, weight: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * codes.numel() * weight.shape[0]


def _linear(x: Tensor, weight: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * x.numel() * weight.shape[0]


def _linear_backward(grad: Tensor, x: Tensor | None, weight: Tensor | None, *rest: Any, **_: Any) -> int:
    return sum(2 * grad.numel() * each.shape[-1] for each in (x, weight) if each is not None)


def _register(counter: ModuleType) -> None:
    formulas: dict[str, Any] = {"int8_linear": _int8_linear, "linear": _linear, "linear_backward": _linear_backward}
    formulas["cached_attention"] = _cached
    for name, has_tables in (("varlen_attention", False), ("rotary_attention", True), ("grid_bias_attention", True)):
        formulas |= {name: partial(_forward, has_tables), f"{name}_backward": partial(_backward, has_tables)}
    for name, formula in formulas.items():
        counter.register_flop_formula(getattr(torch.ops.vitops, name), get_raw=True)(formula)


class _RegisterOnImport:
    """The counter reads the formulas when it is made, and we must not import it first: it imports Triton."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            spec.loader.exec_module = partial(_load_and_register, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


def _load_and_register(load: Callable[[ModuleType], None], counter: ModuleType) -> None:
    load(counter)
    _register(counter)


def register_formulas() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
