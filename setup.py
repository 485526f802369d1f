"""Builds the `cpu` backend's library. Everything else about the package is in pyproject.toml.

The library includes neither Python's headers nor PyTorch's, so one build serves every version of both.
`CXX` names the compiler, and `CXXFLAGS` and `LDFLAGS` add to its flags.
"""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("vitops/kernels/cpu/csrc")
# These come after `CXXFLAGS`, so that arithmetic is what the source says with any compiler and any settings.
FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -fno-exceptions -fno-strict-aliasing -fno-fast-math -ffp-contract=off"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
EVERYWHERE = {"isa_portable.cpp": "", "driver.cpp": ""}
X86_64 = {"isa_avx512.cpp": AVX512, "isa_avx512_bf16.cpp": f"{AVX512} -mavx512bf16"}


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def run_compiler(flags: str, *paths: str | Path) -> str:
    command = [*compiler(), *shlex.split(flags), *map(str, paths)]
    try:
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(f"{error}; vitops will work without its cpu backend") from error


def assembles_avx_vnni() -> bool:
    """binutils does from 2.36 on, and Clang from 12."""
    command = [*compiler(), "-x", "assembler", "-c", "-o", os.devnull, "-"]
    source = b"{vex} vpdpbusd %ymm0, %ymm0, %ymm0\n"
    return subprocess.run(command, input=source, capture_output=True, check=False).returncode == 0


class BuildLibrary(build_ext):
    """Compiles each instruction set's file with flags of its own, and links a plain shared library."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.unlink(missing_ok=True)  # a failed build must not ship the last one's library
        for folder in (library.parent, Path(self.build_temp)):
            folder.mkdir(parents=True, exist_ok=True)
        files = EVERYWHERE
        if run_compiler("-dumpmachine").startswith(("x86_64", "amd64")):
            files = X86_64 | {"isa_avx2.cpp": f"{AVX2} -DVITOPS_AVX_VNNI={assembles_avx_vnni():d}"} | EVERYWHERE
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(self._compile, files, files.values()))
        run_compiler(f"-shared {os.environ.get('LDFLAGS', '')} -o", library, *objects)

    def copy_extensions_to_source(self) -> None:
        Path(self.get_ext_fullpath(self.extensions[0].name)).unlink(missing_ok=True)  # nor leave it in a checkout
        super().copy_extensions_to_source()

    def _compile(self, name: str, isa_flags: str) -> Path:
        target = Path(self.build_temp, name).with_suffix(".o")
        run_compiler(f"-O2 {os.environ.get('CXXFLAGS', '')} {FLAGS} {isa_flags} -c -o", target, SOURCES / name)
        return target


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    # Optional: with no compiler the install goes on, and the `sdpa` backend serves.
    ext_modules=[Extension("vitops.kernels.cpu.libvitops_cpu", sources=[], optional=True)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
