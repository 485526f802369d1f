"""Compile the Triton kernels for a GPU that is not here, through their real launchers, and read the result.

Needs a process without TRITON_INTERPRET.
"""

import io
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction

from vitops.kernels import devices
from vitops.kernels.calls import AttentionBackwardCall, AttentionCall, RotaryAttentionCall, RotaryCall
from vitops.kernels.triton import attention, attention_backward, rotary

# Bytes of shared memory that one program may have. Triton's compiler does not check.
SHARED_MEMORY = {
    "sm_80": 163 * 1024,
    "sm_86": 99 * 1024,
    "sm_89": 99 * 1024,
    "sm_90": 227 * 1024,
    "sm_100": 227 * 1024,
    "sm_120": 99 * 1024,
    "gfx90a": 64 * 1024,
    "gfx942": 64 * 1024,
    "gfx1100": 64 * 1024,
}
_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel uses."""

    kernel: str
    shared_memory: int
    tensor_memory: int  # columns, on sm_100
    registers: int  # for each thread
    spilled: int  # bytes of stack or scratch, for each thread
    instructions: dict[str, int]  # how often each one stands in the machine code
    inner_loop: tuple[str, ...] = ()  # on NVIDIA, the instructions of the first loop that multiplies matrices
    advice: str = ""  # what ptxas prints

    def fits(self, architecture: str) -> bool:
        return self.shared_memory <= SHARED_MEMORY[architecture] and self.tensor_memory <= _TENSOR_MEMORY_COLUMNS


def _target(architecture: str) -> GPUTarget:
    if architecture.startswith("sm_"):
        return GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


@contextmanager
def compiling_for(architecture: str, only: str | None = None) -> Iterator[list[Any]]:
    """While inside, a launch compiles its kernel, adds it to the list and runs nothing. CPU tensors will do."""
    compiled = []
    run = JITFunction.run

    def compile_only(self: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        if only in (None, self.__name__):
            compiled.append(run(self, *args, grid=grid, warmup=True, **options))

    stub = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: _target(architecture),
    )
    with (
        patch.object(type(triton.runtime.driver), "active", stub),
        patch.object(JITFunction, "run", compile_only),
        patch.object(devices, "architecture", lambda device: architecture),
    ):
        yield compiled


def resources(kernel: Any, *, disassemble: bool = False) -> Resources:
    if "amdgcn" in kernel.asm:
        usage = code = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)", r"(?m)^\t([a-z]\w+)"
    else:
        usage, code = _cuobjdump(kernel, "-res-usage"), _cuobjdump(kernel, "-sass") if disassemble else ""
        patterns = r"REG:(\d+)", r"STACK:(\d+)", r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)"
    registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns[:2])
    memory = kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", None) or 0
    more = (_inner_loop(code), _advice(kernel)) if disassemble and "cubin" in kernel.asm else ()
    return Resources(kernel.name, *memory, registers, spilled, Counter(re.findall(patterns[2], code)), *more)


def _inner_loop(sass: str) -> tuple[str, ...]:
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    for end, text in code.items():
        if jump := re.search(r"BRA.*0x([0-9a-f]+)", text):
            body = tuple(each for address, each in code.items() if int(jump[1], 16) <= address <= end)
            if any("MMA" in each for each in body):
                return body
    return ()


def _advice(kernel: Any) -> str:
    """Triton drops it. Only sm_90 has the matrix instructions that ptxas may serialise."""
    if kernel.metadata.target.arch != 90:
        return ""
    # Triton's own step is run again, since which ptxas it takes, and with what options, changes between releases.
    with triton.knobs.nvidia.scope(), redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        make_backend(kernel.metadata.target).make_cubin(kernel.asm["ptx"], {}, kernel.metadata, 90)
    return log.getvalue()


def _cuobjdump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def launch_all(
    dtype: torch.dtype, head_size: int, pairs: int, tokens: int = 256, segments: int = 64,
    *, softcap: float | None = None, alibi: bool = False, grid: tuple[int, int] | None = None,
) -> None:  # fmt: skip
    """Every launcher that takes these options, as a tower calls it: views of a packed qkv, 16 heads, float32 tables."""
    q, k, v = torch.empty(tokens, 3, 16, head_size, dtype=dtype).unbind(1)
    table, lse, out = torch.empty(tokens, pairs), torch.empty(16, tokens), q.contiguous()
    offsets = torch.empty(2 * segments + 1, dtype=torch.int32)[segments:]  # its alignment changes with S
    fields = q, k, v, offsets, offsets, None, head_size**-0.5, (-1, -1)
    changes: dict[str, Any] = {"softcap": softcap}
    if alibi:
        changes["alibi_slopes"] = torch.empty(16).expand(segments, -1)
    if grid:
        changes["row_bias"], changes["column_bias"] = (torch.empty(tokens, 16, side, dtype=dtype) for side in grid)
    attention.run(AttentionCall(*fields, **changes))
    if not grid:
        attention.run(RotaryAttentionCall(*fields, table, table, False, **changes))
    attention_backward.run(AttentionBackwardCall(*fields, out, lse, out, None, **changes))
    if not (softcap or alibi or grid):
        rotary.run(RotaryCall((q[None], k[None]), table[None], table[None], False, False))


def compile_all(
    architecture: str, dtype: torch.dtype, head_size: int, pairs: int | None = None, *, only: str | None = None,
    disassemble: bool = False, float32_precision: str = "ieee", **changes: Any,
) -> list[Resources]:  # fmt: skip
    """Each distinct kernel of `launch_all`, or those named `only`. `changes` are its options for the scores."""
    torch.backends.cuda.matmul.fp32_precision = float32_precision
    with compiling_for(architecture, only) as compiled:
        launch_all(dtype, head_size, head_size // 2 if pairs is None else pairs, **changes)
    return [resources(kernel, disassemble=disassemble) for kernel in {x.hash: x for x in compiled}.values()]


def count_kernels(
    architecture: str, dtype: torch.dtype, head_size: int, sizes: list[tuple[int, int]], **changes: Any
) -> int:
    """How many distinct kernels serve packs of these (tokens, segments)."""
    with compiling_for(architecture) as compiled:
        for tokens, segments in sizes:
            launch_all(dtype, head_size, head_size // 2, tokens, segments, **changes)
    return len({kernel.hash for kernel in compiled})
