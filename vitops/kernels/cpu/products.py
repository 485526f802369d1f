"""How PyTorch multiplies matrices on this processor."""

from functools import cache

import torch

from vitops._internals import torch as internals
from vitops._internals.private import Private
from vitops.kernels import devices
from vitops.kernels.choice import registry
from vitops.kernels.cpu import library

_LINEAR_ISAS = {torch.float32: "avx512", torch.bfloat16: "avx512_bf16"}


def loaded() -> library.Library | None:
    return None if registry.why_unavailable(registry.find("cpu")) else library.load()


def has_fast_int_mm() -> bool:
    """PyTorch gives its int8 product to oneDNN only with AVX-512 VNNI."""
    ours = loaded()
    has_vnni = ours is not None and ours.isa >= library.ISAS.index("avx512") and ours.isa in ours.vnni_isas
    return has_vnni and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def use_amx(dtype: torch.dtype) -> bool:
    if dtype not in library.load().amx_dtypes:
        return False
    # AMX also needs the operating system's leave, which old kernels and some sandboxes do not give.
    return bool(
        torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and internals.may_use_amx.or_else(bool)()
    )


@cache
def dtypes_slower_than_float32() -> list[torch.dtype]:
    if not torch.backends.mkldnn.is_available():  # another library does the products, at a speed that we do not know
        return []
    is_fast = {
        torch.bfloat16: _ask(internals.has_bfloat16_products) and not _bfloat16_kernel_is_slow(),
        torch.float16: _ask(internals.has_float16_products),
    }
    return [dtype for dtype, fast in is_fast.items() if not fast]


@cache
def dtypes_to_reroute() -> list[torch.dtype]:
    """Those whose linear layers are known to be faster on our kernel than through `F.linear`.

    On AMD, PyTorch's MKL does without AVX-512. bfloat16 goes to oneDNN, which packs the weights again in every call.
    """
    is_amd = "AMD" in devices.name(torch.device("cpu")) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return [dtype for dtype in _LINEAR_ISAS if is_amd and has_linear_kernel(dtype)]


@cache
def is_float32_slow() -> bool:
    """Whether MKL reaches only half of the peak. Zen 4 runs AVX-512 in two halves, so AVX2 comes near its peak."""
    return torch.float32 in dtypes_to_reroute() and "(family 25," not in devices.name(torch.device("cpu"))


def has_linear_kernel(dtype: torch.dtype) -> bool:
    ours = loaded()
    return ours is not None and dtype in _LINEAR_ISAS and ours.isa >= library.ISAS.index(_LINEAR_ISAS[dtype])


@cache
def has_step_kernels() -> bool:
    """Whether ours are the fastest for a few tokens. The portable build has no product to beat a tuned BLAS."""
    ours = loaded()
    return ours is not None and library.ISAS[ours.isa] != "portable"


def _ask(has_products: Private) -> bool:
    return bool(has_products.or_else(lambda: True)())


def _bfloat16_kernel_is_slow() -> bool:
    """With AVX-512, oneDNN uses `vdpbf16ps` even where that is slow, and emulates it where it is missing."""
    ours = loaded()
    return ours is not None and library.ISAS[ours.fastest_isa] == "avx512" and not use_amx(torch.bfloat16)
