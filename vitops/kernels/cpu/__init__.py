"""The `cpu` backend: our C++ kernels, in csrc/, called through ctypes.

They include no header of Python or PyTorch, so one build serves every version of both.
"""

from vitops.kernels.backend import Backend
from vitops.kernels.calls import FEATURES, AttentionCall, Call, tables_of, widest_head
from vitops.kernels.choice import registry
from vitops.kernels.cpu import abi, library
from vitops.kernels.cpu.defers import yields_to_sdpa


def _unavailable() -> str | None:
    try:
        library.load()
    except library.UnavailableError as error:
        return str(error)
    return None


def _declines(call: Call) -> str | None:
    if call.device.type != "cpu":
        return f"takes CPU tensors, got {call.device}"
    if call.dtype not in library.DTYPES:
        return f"takes float32, bfloat16 or float16, got {call.dtype}"
    if (head_size := widest_head(call)) > abi.LARGEST_HEAD:
        return f"takes head sizes up to {abi.LARGEST_HEAD}, got {head_size}"
    if isinstance(call, AttentionCall) and any(table.shape[2] > abi.LARGEST_HEAD for table in tables_of(call)):
        return f"takes grids of up to {abi.LARGEST_HEAD} a side"
    return None


def _describe() -> str:
    loaded = library.load()
    wider = "" if loaded.isa == loaded.widest_isa else f" (the processor has {library.ISAS[loaded.widest_isa]})"
    return f"instruction set {library.ISAS[loaded.isa]}{wider}"


registry.add(
    Backend(
        "cpu",
        50,
        attention=abi.attention,
        rotary_attention=abi.rotary_attention,
        attention_backward=abi.attention_backward,
        rotary=abi.rotary,
        features=FEATURES,
        takes_unbatched=True,
        unavailable=_unavailable,
        declines=_declines,
        yields_to=yields_to_sdpa,
        is_fused_on=lambda device, dtype: device.type == "cpu" and dtype in library.DTYPES,
        describe=_describe,
    )
)
