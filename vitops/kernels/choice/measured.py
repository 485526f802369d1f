"""Which backend is fastest where, as measured. Where no row applies, priority decides."""

from typing import NamedTuple

from vitops.kernels import devices
from vitops.kernels.calls import AttentionCall, Call, RotaryAttentionCall

# Segments that are shorter than this on average are bound by memory traffic, and longer ones by arithmetic.
_LONG = 256


class Shape(NamedTuple):
    """What a measurement speaks for. All of it is known without reading a tensor."""

    architecture: str
    kernel: str  # "attention", "rotary_attention" or "attention_backward"
    dtype: str
    head_size: int
    segments: str  # "short" or "long"


# The backends that were measured on a shape, fastest first. `vitops bench --rankings` prints rows to paste here.
# There are none yet, as nothing has been measured on a GPU.
RANKINGS: dict[Shape, tuple[str, ...]] = {}


def shape_of(architecture: str, kernel: str, dtype: str, head_size: int, tokens: int, segments: int) -> Shape:
    return Shape(architecture, kernel, dtype, head_size, "short" if tokens < _LONG * segments else "long")


def faster_than(name: str, call: Call) -> tuple[str, ...]:
    """The backends that were measured to beat backend `name` on calls like `call`."""
    if not RANKINGS or not isinstance(call, AttentionCall):
        return ()
    tokens, _, head_size = call.q.shape
    kernel = "rotary_attention" if isinstance(call, RotaryAttentionCall) else call.kernel
    dtype = str(call.dtype).removeprefix("torch.")
    shape = shape_of(devices.architecture(call.device), kernel, dtype, head_size, tokens, len(call.cu_seqlens) - 1)
    ranking = RANKINGS.get(shape, ())
    return ranking[: ranking.index(name)] if name in ranking else ()
