"""One core's peak, for benchmarks to compare against."""

from time import perf_counter

import torch

from vitops.kernels.cpu import abi, library

_ROUNDS = 2_000_000  # about 5 ms
_TRIES = 12


def peak_flops(dtype: torch.dtype) -> float:
    """Floating-point operations per second of the instruction that multiplies `dtype` in the kernels.

    That is `vdpbf16ps` for bfloat16 where it is in use, and otherwise a float32 multiply-add. It is timed on
    independent chains in registers, and the best of several tries counts.
    """
    if dtype not in library.DTYPES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    return max(_rate(dtype) for _ in range(_TRIES))


def _rate(dtype: torch.dtype) -> float:
    start = perf_counter()
    operations = abi.spin(dtype, _ROUNDS)
    return operations / (perf_counter() - start)
