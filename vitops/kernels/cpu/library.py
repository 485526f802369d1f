"""Load the C++ library, and choose the instruction set that it runs."""

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

from vitops._internals import torch as internals
from vitops.kernels.cpu import structs

ABI_VERSION = 8  # kAbiVersion in csrc/abi.h
ISAS = ("portable", "avx2", "avx512", "avx512_bf16")  # by their numbers there
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
PATH = Path(__file__).with_name("libvitops_cpu.so")
_HOW_TO_BUILD = "install vitops again (`pip install -v` shows the compiler's errors)"


class UnavailableError(RuntimeError):
    """The library cannot run in this process."""


class Library:
    """The entry points of csrc/abi.h, and what every call to them shares."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise UnavailableError(f"its C++ library was not built: with GCC 10+ or Clang 10+ present, {_HOW_TO_BUILD}")
        self._handle = ctypes.CDLL(str(path))
        if (version := self._function("abi_version")()) != ABI_VERSION:
            raise UnavailableError(f"{path} is stale, with ABI {version} in place of {ABI_VERSION}: {_HOW_TO_BUILD}")
        struct_bytes = self._function("struct_bytes", ctypes.c_int64)
        if any(struct_bytes(index) != each.size for index, each in enumerate(structs.ALL)):
            raise UnavailableError(f"the structs of {path} are not those of structs.py: {_HOW_TO_BUILD}")
        self.forward = self._function("forward", ctypes.c_char_p)
        self.backward = self._function("backward", ctypes.c_char_p)
        self.rotary = self._function("rotary", ctypes.c_char_p)
        self.round = self._function("round", ctypes.c_char_p)
        self.linear = self._function("linear", ctypes.c_char_p)
        self.cached = self._function("cached", ctypes.c_char_p)
        self.spin = self._function("spin", ctypes.c_char_p, ctypes.c_int64)
        self.has_vnni = self._function("has_vnni", ctypes.c_int64)
        self.widest_isa: int = self._function("widest_isa")()
        self.fastest_isa: int = self._function("fastest_isa")()
        has_amx = self._function("has_amx", ctypes.c_int64)
        self.amx_dtypes = {dtype for dtype, number in DTYPES.items() if has_amx(number)}
        self.isa = min(self.widest_isa, _isa_cap(default=ISAS[self.fastest_isa]))
        # Only the processor's own width counts, so that a cap of `avx2` runs what a processor with AVX2 alone does.
        own_width = range(min(self.widest_isa, ISAS.index("avx512")), self.widest_isa + 1)
        self.vnni_isas = {isa for isa in own_width if self.has_vnni(isa)}
        self.parallel = _openmp_entry()

    def _function(self, name: str, *argument_types: type) -> "ctypes._NamedFuncPointer":
        function = self._handle[f"vitops_{name}"]
        function.argtypes, function.restype = argument_types, ctypes.c_int64
        return function


@cache
def load() -> Library:
    return Library(PATH)


def _isa_cap(default: str) -> int:
    name = os.environ.get("VITOPS_CPU_ISA") or default
    if name not in ISAS:
        raise UnavailableError(f"VITOPS_CPU_ISA must be one of {', '.join(ISAS)}, got {name!r}")
    return ISAS.index(name)


def _openmp_entry() -> int:
    # In the order in which torch's own calls are bound: a preloaded runtime, such as Intel's, and then the libraries
    # that torch links, whatever their file names.
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    entry = entry or getattr(ctypes.CDLL(internals.extension_file.get()), "GOMP_parallel", None)
    if entry is None:
        raise UnavailableError("it takes its threads from PyTorch's OpenMP runtime, and this PyTorch has none")
    return ctypes.cast(entry, ctypes.c_void_p).value or 0
