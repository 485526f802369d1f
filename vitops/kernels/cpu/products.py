"""How PyTorch multiplies half-precision matrices on this processor."""

import torch

from vitops._internals import torch as internals
from vitops._internals.private import Private
from vitops.kernels.choice import registry
from vitops.kernels.cpu import library


def use_amx(dtype: torch.dtype) -> bool:
    if dtype not in library.load().amx_dtypes:
        return False
    # AMX also needs the operating system's leave, which old kernels and some sandboxes do not give.
    return bool(
        torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and internals.may_use_amx.or_else(bool)()
    )


def dtypes_slower_than_float32() -> list[torch.dtype]:
    if not torch.backends.mkldnn.is_available():  # another library does the products, at a speed that we do not know
        return []
    is_fast = {
        torch.bfloat16: _ask(internals.has_bfloat16_products) and not _bfloat16_kernel_is_slow(),
        torch.float16: _ask(internals.has_float16_products),
    }
    return [dtype for dtype, fast in is_fast.items() if not fast]


def _ask(has_products: Private) -> bool:
    return bool(has_products.or_else(lambda: True)())


def _bfloat16_kernel_is_slow() -> bool:
    """With AVX-512, oneDNN uses `vdpbf16ps` even where that is slow, and emulates it where it is missing."""
    if registry.why_unavailable(registry.find("cpu")):
        return False
    return library.ISAS[library.load().fastest_isa] == "avx512" and not use_amx(torch.bfloat16)
