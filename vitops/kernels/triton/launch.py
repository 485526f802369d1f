"""What the launchers share. All of it runs with the inputs' GPU as the current one."""

from typing import Any

import torch
from torch import Tensor

from vitops.kernels import devices
from vitops.kernels.calls import AttentionCall, widest_head
from vitops.kernels.triton import tiles
from vitops.kernels.triton.interpreter import is_interpreted

# The attention kernels' integers. Triton would otherwise compile again for 1 and for multiples of 16.
PACK_ARGUMENTS = ["cu_seqlens", "cu_seqlens_k", "segments", "tokens", "keys", "left", "right", "heads", "group"]


def launch(kernel: Any, programs: int, tile: tiles.Tile, *arguments: Any) -> None:
    # With a * b - c fused, a large score no longer cancels against its own lse, and q would be rotated
    # differently in the forward and the backward. Matrix products are not affected.
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    if tile.registers:
        options["maxnreg"] = tile.registers
    kernel[(programs,)](*arguments, **options)


def tile_architecture(device: torch.device) -> str:
    """The interpreter runs the tiles of sm_90."""
    return "sm_90" if is_interpreted() else devices.architecture(device)


def tiles_for(call: AttentionCall) -> tiles.Tiles:
    return tiles.TABLE[tiles.key(tile_architecture(call.device), call.dtype, widest_head(call))]


def precision(call: AttentionCall) -> str:
    """Of float32 matrix products."""
    allowed = call.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and tile_architecture(call.device).startswith(("sm_", "gfx942")) else "ieee"


def pack_arguments(call: AttentionCall) -> tuple[Any, ...]:
    """The values of `PACK_ARGUMENTS`."""
    (tokens, heads, _), (keys, k_heads, _) = call.q.shape, call.k.shape
    offsets = k_offsets = _on_device(call.cu_seqlens, call.device)
    if call.cu_seqlens_k is not call.cu_seqlens:
        k_offsets = _on_device(call.cu_seqlens_k, call.device)
    left, right = (max(tokens, keys) if side < 0 else side for side in call.window)
    return offsets, k_offsets, offsets.shape[0] - 1, tokens, keys, left, right, heads, heads // k_heads


def _on_device(offsets: Tensor, device: torch.device) -> Tensor:
    if offsets.device == device:
        return offsets.contiguous()
    # From pinned memory the copy does not wait. From our own, the caller may change theirs at once.
    pinned = torch.empty(offsets.shape, dtype=offsets.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(offsets).to(device, non_blocking=True)
