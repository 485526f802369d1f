"""`torch.library.opcheck`, and what it misses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vitops._internals import torch as internals

_OTHER_TESTS = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


def opcheck(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Check the registration of `op`, any custom op, on one set of arguments, which are left unchanged.

    It runs `torch.library.opcheck`'s tests, with float8 inputs made to work, and compares the strides of
    the real and the fake outputs. Returns each test's name with "SUCCESS", or raises for the first failure.
    """
    op = _overload(op)
    args, kwargs = tuple(args), dict(kwargs or {})
    _check_strides(op, args, kwargs)
    # torch's schema test compares inputs before and after with `allclose`, which has no float8 kernel.
    with _comparing_float8_as_float32():
        results = torch.library.opcheck(op, args, kwargs, test_utils="test_schema")
    results |= torch.library.opcheck(op, args, kwargs, test_utils=_OTHER_TESTS)
    return results | {"test_output_strides": "SUCCESS"}


def _comparing_float8_as_float32() -> Any:
    class Mode(internals.dispatch_mode.get()):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.ops.aten.allclose.default:
                args = [x.float() if isinstance(x, Tensor) and x.element_size() == 1 else x for x in args]
            return func(*args, **(kwargs or {}))

    return Mode()


def _overload(op: Any) -> Any:
    if isinstance(op, torch.library.CustomOpDef):
        return op
    if hasattr(op, "overloads"):
        if len(op.overloads()) != 1:
            raise ValueError(f"{op} has the overloads {op.overloads()}: pass one of them")
        op = getattr(op, op.overloads()[0])
    if not hasattr(op, "overloadpacket"):
        raise TypeError(f"op must be an operator, such as torch.ops.vitops.rotary, got {op!r}")
    return op


def _copy_with_strides(x: Tensor) -> Tensor:
    """`clone` would close the gaps of a view, and so hide a fake that is wrong only for views."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())  # type: ignore[call-overload]


def _check_strides(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # imports sympy, which is slow

    pytree = internals.pytree.get()
    args, kwargs = pytree.tree_map_only(Tensor, _copy_with_strides, (args, kwargs))
    mode = internals.fake_mode(shape_env=ShapeEnv(), static_shapes=True)
    fake_args, fake_kwargs = pytree.tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
    real_outputs = pytree.tree_leaves(op(*args, **kwargs))
    with mode:
        fake_outputs = pytree.tree_leaves(op(*fake_args, **fake_kwargs))
    for index, (real, fake) in enumerate(zip(real_outputs, fake_outputs, strict=False)):
        if not isinstance(real, Tensor) or not isinstance(fake, Tensor) or real.numel() == 0:
            continue
        if any(isinstance(size, torch.SymInt) for size in fake.shape) or real.shape != fake.shape:
            continue  # a size that depends on data has no stride to compare; a wrong one is torch's to report
        # The stride of a dimension of size 1 is never used.
        if any(size > 1 and a != b for size, a, b in zip(real.shape, real.stride(), fake.stride(), strict=True)):
            raise AssertionError(
                f"{op}: output {index} has strides {real.stride()}, but its fake's are {fake.stride()}"
            )
