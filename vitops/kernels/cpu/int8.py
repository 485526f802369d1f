"""The int8 ops on the fastest kernel that a device has."""

import warnings
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops._internals import torch as internals
from vitops.kernels import int8 as reference
from vitops.kernels.choice import registry
from vitops.kernels.cpu import abi, library, products
from vitops.kernels.linear import epilogue
from vitops.meta.int8 import Operands, linear_output

_ROWS_IN_THE_CACHE = 256


def round_rows(x: Tensor, norm: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`norm` is empty, or the weight and the bias of a layer norm that comes first."""
    if x.is_cpu and x.dtype in library.DTYPES and products.loaded() is not None and not _is_reference_forced():
        return abi.round_rows(x, norm, eps)
    return reference.round_rows(F.layer_norm(x, x.shape[-1:], norm[0], norm[1], eps) if norm else x)


def linear(operands: Operands, *, warns: bool = True) -> Tensor:
    codes, weight = operands.codes, operands.weight
    if (cause := why_slow(codes.device)) and warns:
        _warn_once(cause)
    is_usual = operands.dtype in library.DTYPES and codes.shape[-1] % 4 == 0 and codes.numel() and weight.numel()
    if cause or not is_usual or _is_reference_forced():
        return reference.linear(operands)
    is_large = codes.numel() >= abi.TOKENS_FOR_AMX * codes.shape[-1]
    return _by_onednn(operands) if is_large and _is_onednn_faster() else abi.int8_linear(operands)


def runs_our_kernel() -> bool:
    return not why_slow(torch.device("cpu")) and not _is_onednn_faster()


def name_of_kernel() -> str:
    loaded = library.load()
    ours = f"its {library.ISAS[loaded.isa]} kernel {'with' if loaded.isa in loaded.vnni_isas else 'without'} VNNI"
    return f"oneDNN's AMX kernel, and under {abi.TOKENS_FOR_AMX} rows on {ours}" if _is_onednn_faster() else ours


def whole_product(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`x @ weight`, of bytes, rounded to `dtype`. PyTorch's own is a plain loop without AVX-512 VNNI."""
    is_signed = x.dtype == torch.int8
    codes = x.view(torch.uint8) ^ 128 if is_signed else x
    ones = [x.new_ones(count, dtype=torch.float32) for count in (x.shape[0], weight.shape[1])]
    zero_points = codes.new_full(x.shape[:1], 128 * is_signed)
    return linear(Operands(codes, ones[0], zero_points, weight.T, ones[1], None, dtype), warns=False)


def why_slow(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"vitops has no int8 kernel for {device.type}"
    if not (loaded := products.loaded()):
        return f"the cpu backend is unavailable: {registry.why_unavailable(registry.find('cpu'))}"
    return "vitops has no int8 kernel for a processor without AVX2" if library.ISAS[loaded.isa] == "portable" else None


def warn_if_slow(device: torch.device) -> None:
    if cause := why_slow(device):
        _warn_once(cause)


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"vitops: int8 layers save memory here but are slower than floats, because {cause}", stacklevel=2)


def _is_reference_forced() -> bool:
    return registry.forced_name() == "reference"


def _is_onednn_faster() -> bool:
    """Intel's matrix unit multiplies bytes at eight times the rate of VNNI."""
    return products.use_amx(torch.bfloat16) and products.has_fast_int_mm()


def _by_onednn(operands: Operands) -> Tensor:
    codes, scales, zero_points, weight, weight_scales, bias, _, activation, residual = operands
    out, totals = linear_output(operands), None
    by_row = out.view(-1, len(weight)), codes.reshape(-1, weight.shape[1]), scales.flatten(), zero_points.flatten()
    for to, rows, row_scales, row_zeros in zip(*(each.split(_ROWS_IN_THE_CACHE) for each in by_row), strict=True):
        signed = (rows ^ 128).view(torch.int8)
        if totals is None:  # A row of ones sums the weights, which then need no pass of their own.
            signed = torch.cat([signed, signed.new_ones(1, weight.shape[1])])
        sums = internals.int8_product(signed.contiguous(), weight.contiguous().T)
        sums, totals = (sums[:-1], sums[-1]) if totals is None else (sums, totals)
        to.copy_(reference.scaled(sums.addr_(128 - row_zeros.int(), totals), row_scales, weight_scales, bias))
    return epilogue(out, activation, residual)
