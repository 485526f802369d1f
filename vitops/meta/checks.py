"""Checks that several ops share. Each error names the argument and the value found."""

from collections.abc import Sequence

import torch
from torch import Tensor

_FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_INDEX_DTYPES = frozenset({torch.int32, torch.int64})


def check_float(name: str, tensor: Tensor) -> None:
    check_float_dtype(name, tensor.dtype)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_index(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} must be on {other_name}'s device, {other.device}, got {tensor.device}")


def check_alike(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """`tensor` has the dtype and device of `other`."""
    if tensor.dtype != other.dtype:
        raise TypeError(f"{name} must have {other_name}'s dtype, {other.dtype}, got {tensor.dtype}")
    check_device(name, tensor, other_name, other)


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_positive(name: str, value: int, limit: int | None = None) -> None:
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    if limit is not None and value > limit:
        raise ValueError(f"{name} must be at most {limit}, got {value}")


def has_values(tensor: Tensor) -> bool:
    """A fake tensor names a real device, and only its memory gives it away."""
    return tensor.untyped_storage().device.type != "meta"


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and of lse for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
