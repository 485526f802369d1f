"""Repairs to Triton's interpreter, so that a kernel that passes under it has been tested.

As shipped (3.5 to 3.9) it computes on the bit patterns of bfloat16 as if they were integers, reads and
writes any address, and lets integers wrap. Before 3.7 it cannot run a loop with numpy 2.4.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from vitops.kernels.choice import registry
from vitops.kernels.triton import interpreter as state

_Repairs = Iterator[tuple[Any, str, Any]]  # an object, an attribute of it, and its replacement


@contextmanager
def repaired() -> Iterator[None]:
    """While inside, interpreted kernels get bfloat16 right, and raise on a stray access or an overflow.

    It changes Triton for the whole process. Without TRITON_INTERPRET, or without Triton, it does nothing.
    """
    if state.is_repaired or not state.is_interpreted() or registry.why_unavailable(registry.find("triton")):
        yield
        return
    import numpy as np
    from triton.runtime import interpreter

    with ExitStack() as stack:
        # As on a GPU, NaN and infinity are values like any other.
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        for repairs in (_bfloat16, _fused_multiply_add, _bounds, _overflow, _language):
            for owner, name, replacement in repairs(interpreter, np):
                stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(patch.object(state, "is_repaired", True))
        yield


def _bfloat16(interpreter: Any, np: Any) -> _Repairs:
    """Widen bfloat16 operands to float32, and round results to nearest even."""
    builder, tl, Handle = interpreter.InterpreterBuilder, interpreter.tl, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(x: Any) -> Any:
        if not x.dtype.scalar.is_bf16():
            return x
        return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(data: Any) -> Any:
        return Handle(torch.tensor(data, device="cpu").bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def cast_impl(self: Any, x: Any, dtype: Any) -> Any:
        return rounded(widened(x).data) if dtype.scalar.is_bf16() else cast(self, widened(x), dtype)

    def binary_op(self: Any, x: Any, y: Any, operation: Callable[..., Any]) -> Any:
        if not x.dtype.scalar.is_bf16():
            return binary(self, x, y, operation)
        result = operation(widened(x).data, widened(y).data)
        return Handle(result, tl.int1) if result.dtype == bool else rounded(result)

    yield builder, "cast_impl", cast_impl
    yield builder, "binary_op", binary_op
    yield builder, "create_dot", lambda self, x, y, *rest: dot(self, widened(x), widened(y), *rest)


def _fused_multiply_add(interpreter: Any, np: Any) -> _Repairs:
    """Round once, as a GPU does."""

    def create_fma(self: Any, x: Any, y: Any, z: Any) -> Any:
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    yield interpreter.InterpreterBuilder, "create_fma", create_fma


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


def _bounds(interpreter: Any, np: Any) -> _Repairs:
    """Each load and store must lie inside one of the launch's tensors, from its first element to its last."""
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    set_up, load, store = executor._init_args_hst, builder.create_masked_load, builder.create_masked_store
    extents: list[tuple[int, int]] = []

    def init_args(self: Any, *given: Any) -> Any:
        args, kwargs = set_up(self, *given)
        extents.clear()
        for x in _tensors([*args, *kwargs.values()]):
            if x.numel():
                last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
                extents.append((x.data_ptr(), x.data_ptr() + last * x.element_size()))
        return args, kwargs

    def check(access: str, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(first <= low and high <= last for first, last in extents):
                raise IndexError(f"{access} out of bounds: no argument holds addresses {low:#x} to {high:#x}")

    def checked_load(self: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        check("load", pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        check("store", pointers, mask)
        return store(self, pointers, value, mask, *rest)

    yield executor, "_init_args_hst", init_args
    yield builder, "create_masked_load", checked_load
    yield builder, "create_masked_store", checked_store


def _overflow(interpreter: Any, np: Any) -> _Repairs:
    """A sum, difference or product of 32-bit integers must fit in one."""
    builder = interpreter.InterpreterBuilder

    def checked(operation: Callable[..., Any]) -> Callable[..., Any]:
        def create(self: Any, x: Any, y: Any) -> Any:
            result = self.binary_op(x, y, operation)
            if result.data.dtype == np.int32 and (operation(x.data, y.data, dtype=np.int64) != result.data).any():
                raise OverflowError(f"int32 overflow in {operation.__name__}")
            return result

        return create

    for name, operation in (("create_add", np.add), ("create_sub", np.subtract), ("create_mul", np.multiply)):
        yield builder, name, checked(operation)
    # Triton's own check takes eight operations for each of these, and then drops its verdict.
    shared = interpreter.interpreter_builder
    yield shared, "options", dataclasses.replace(shared.options, sanitize_overflow=False)


def _language(interpreter: Any, np: Any) -> _Repairs:
    """Let a scalar bound a loop, and patch `triton.language` once a launch, not at each call of a function."""
    patch_language, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
    run = interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def patch_lang_tensor(tensor: Any, *scope: Any) -> None:
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def patch_lang(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return run(self, *args, **kwargs)

    yield interpreter, "_patch_lang_tensor", patch_lang_tensor
    yield interpreter, "_patch_lang", patch_lang
    yield interpreter.GridExecutor, "__call__", launch
