"""What the launchers share."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from vitops.kernels import devices
from vitops.kernels.adapt.adapters import sign_and_size
from vitops.kernels.calls import AttentionCall, features_of, widest_head
from vitops.kernels.choice import tiles, tuning
from vitops.kernels.triton import interpreter
from vitops.kernels.triton.grid import patch_width
from vitops.kernels.triton.pieces import View, view_of

# The attention kernels' integers. Triton would otherwise compile again for 1 and for multiples of 16.
PACK_ARGUMENTS = ["cu_seqlens", "cu_seqlens_k", "segments", "tokens", "keys", "left", "right", "heads", "group"]
_MAX_PLANS = 256
TRITON = TorchVersion(triton.__version__)
# With a second stage, ptxas makes each matrix instruction of `grad_q` wait for the one before (warning C7515).
_STAGES_SERIALISE = TRITON < "3.8"


class Launch(NamedTuple):
    kernel: Any
    programs: int
    tile: tiles.Tile
    arguments: tuple[Any, ...]
    saves_registers: bool = False  # by the order of its instructions, from triton 3.9 and on NVIDIA alone


class _Replay(NamedTuple):
    """A launch with its kernel looked up, and holes for the tensors' addresses."""

    run: Callable[..., None]
    arguments: list[Any]
    holes: list[tuple[int, int, tuple[Any, ...]]]  # which argument, which tensor, and the rest of its `View`


plans: dict[Hashable, list[_Replay]] = {}


def launch_all(launches: Callable[..., Iterable[Launch]], tensors: Sequence[Tensor], options: Hashable) -> None:
    """Start `launches(*tensors, options)`, which depends on no more than the options and the tensors' layouts.

    A tower's layers repeat a call on other addresses. To work its arguments out again, and for Triton to find the
    kernel from them, would take the host longer than the GPU needs for a layer of windows.
    """
    addresses = [x.data_ptr() for x in tensors]
    device = tensors[0].get_device()
    layouts = [(x.shape, x.stride(), x.dtype) for x in tensors]
    kind = (launches, device, options, *layouts, *[address & 15 for address in addresses])
    with torch.cuda.device(device):
        plan = plans.get(kind)
        if plan is None:
            _launch_and_plan(kind, launches, tensors, options)
            return
        for run, template, holes in plan:
            arguments = template.copy()
            for place, tensor, rest in holes:
                arguments[place] = (addresses[tensor], *rest) if rest else addresses[tensor]
            run(*arguments)


def _launch_and_plan(
    kind: Hashable, launches: Callable[..., Iterable[Launch]], tensors: Sequence[Tensor], options: Hashable
) -> None:
    aliases = [x.detach() for x in tensors]  # one tensor may be given twice now, and two next time
    places = {id(x): index for index, x in enumerate(aliases)}
    started = [(each, start(each)) for each in launches(*aliases, options)]
    if any(compiled is None for _, compiled in started):  # as under the interpreter
        return
    plan = []
    for (_, programs, _, arguments, _), compiled in started:
        holes: list[Any] = [(place, places[id(x)], ()) for place, x in enumerate(arguments) if isinstance(x, Tensor)]
        holes += [(place, places[id(x.data)], x[1:]) for place, x in enumerate(arguments) if isinstance(x, View)]
        template = [None if isinstance(x, Tensor | View) else x for x in arguments]
        plan.append(_Replay(compiled[programs, 1, 1], template, holes))
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[kind] = plan


def start(launch: Launch) -> Any:
    """Returns the compiled kernel."""
    # With a * b - c fused, a large score no longer cancels against its own lse, and q would be rotated
    # differently in the forward and the backward. Matrix products are not affected.
    options = {"num_warps": launch.tile.warps, "num_stages": launch.tile.stages, "enable_fp_fusion": False}
    if launch.tile.registers:
        options["maxnreg"] = launch.tile.registers
    if launch.saves_registers and TRITON >= "3.9":
        options["sched4reg"] = True
    return launch.kernel[(launch.programs,)](*launch.arguments, **options)


def tile_architecture(device: torch.device) -> str:
    """The interpreter runs the tiles of sm_90."""
    return "sm_90" if interpreter.is_interpreted() else devices.architecture(device)


def tiles_at(device: torch.device, dtype: torch.dtype, head_size: int, changes_scores: bool = False) -> tiles.Tiles:
    # Tuned tiles were checked with plain scores alone, and may leave no shared memory for a grid's tables.
    tuned = None if changes_scores else tuning.current(device).tiles
    row = tuned.get((str(dtype).removeprefix("torch."), head_size)) if tuned else None
    if row:
        return row
    architecture = tile_architecture(device)
    key = tiles.key(architecture, dtype, head_size)
    row = tiles.for_changed_scores(key) if changes_scores else tiles.TABLE[key]
    if _STAGES_SERIALISE and architecture == "sm_90":  # with one stage it would spill under its cap
        return row._replace(grad_q=row.grad_q._replace(stages=1, registers=None))
    return row


def tiles_for(call: AttentionCall) -> tiles.Tiles:
    return tiles_at(call.device, call.dtype, widest_head(call), bool(features_of(call)))


def precision(call: AttentionCall) -> str:
    """Of float32 matrix products."""
    allowed = call.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and tile_architecture(call.device).startswith(("sm_", "gfx942")) else "ieee"


def sign_and_scale(call: AttentionCall) -> tuple[int, float]:
    """A factor for q, and the scale that is left. Only unchanged scores are compared before they are scaled."""
    sign, scale = sign_and_size(call.scale)
    return (1, sign * scale) if features_of(call) else (sign, scale)


def score_tensors(call: AttentionCall) -> tuple[Tensor, ...]:
    """The slopes, or the two tables, or nothing."""
    if call.row_bias is not None and call.column_bias is not None:
        return call.row_bias, call.column_bias
    return () if call.alibi_slopes is None else (call.alibi_slopes,)


def score_arguments(softcap: float | None, tensors: Sequence[Tensor], block: int) -> tuple[Any, ...]:
    """A kernel's `softcap` to `WIDTH`, from `score_tensors`, where it takes `block` keys at a time."""
    if len(tensors) < 2:
        return softcap, view_of(tensors[0]) if tensors else None, None, None, None, None, block
    rows, columns = (table.shape[2] for table in tensors)
    return None, None, *map(view_of, tensors), rows, columns, patch_width(rows, columns, block)


def offsets_of(call: AttentionCall) -> tuple[Tensor, ...]:
    """Of the queries, and of the keys if they have their own. On the device."""
    offsets = _on_device(call.cu_seqlens, call.device)
    if call.cu_seqlens_k is call.cu_seqlens:
        return (offsets,)
    return offsets, _on_device(call.cu_seqlens_k, call.device)


def pack_arguments(q: Tensor, k: Tensor, offsets: Sequence[Tensor], window: tuple[int, int]) -> tuple[Any, ...]:
    """The values of `PACK_ARGUMENTS`."""
    (tokens, heads, _), (keys, k_heads, _) = q.shape, k.shape
    left, right = (max(tokens, keys) if side < 0 else side for side in window)
    return offsets[0], offsets[-1], offsets[0].shape[0] - 1, tokens, keys, left, right, heads, heads // k_heads


def _on_device(offsets: Tensor, device: torch.device) -> Tensor:
    if offsets.device == device:
        return offsets.contiguous()
    # From pinned memory the copy does not wait. From our own, the caller may change theirs at once.
    pinned = torch.empty(offsets.shape, dtype=offsets.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(offsets).to(device, non_blocking=True)
