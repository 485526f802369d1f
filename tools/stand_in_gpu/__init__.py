"""Triton's real compiler and launcher on a CUDA driver that runs nothing, with CPU tensors for a GPU's."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from vitops.kernels import devices


@contextmanager
def stand_in_gpu() -> Iterator[ctypes.CDLL]:
    """An sm_90, once in a process that has not imported Triton. Yields the driver, which logs each launch."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
        Path(folder, "libcuda.so").symlink_to(library)
        driver = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        import triton
        from triton.backends.nvidia.driver import CudaDriver

        from vitops.kernels.choice import registry
        from vitops.kernels.triton import proof

        active = CudaDriver()
        active.get_current_device, active.get_current_stream = lambda: 0, lambda device: 0
        active.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(active)
        registry.backends()
        backends = {name: each for name, each in registry._backends.items() if name != "cpu"}
        with (
            patch.object(devices, "architecture", lambda device: "sm_90"),
            patch.object(registry, "_backends", backends),
            patch.object(registry, "_unavailable", {"triton": None}),
            patch.object(proof, "_check", lambda call, kernel: None),  # these kernels compute nothing
            patch("vitops.kernels.triton.interpreter.holds_the_kernels", False),
        ):
            yield driver
