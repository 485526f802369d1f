"""Images that come with their heights and widths."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vitops.integrations.arguments import Arguments, is_set
from vitops.integrations.transformers.implementations import SELECTED_PACKED_NAME, Renamed
from vitops.integrations.transformers.layouts.layout import (
    Image,
    Images,
    Pass,
    Size,
    StockBookkeeping,
    frames_of,
    image_of,
    rows_of,
)
from vitops.integrations.transformers.miniature import noise_for


@dataclass(frozen=True)
class Strip(StockBookkeeping):
    """All patches lie side by side, `[1, channels, height, T * width]`. A merger in mid-tower joins them in windows."""

    names: ClassVar[tuple[str, ...]] = ("target_sizes",)
    dynamic_dims: ClassVar[tuple[tuple[int, ...], ...]] = ((3,), (0,))

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        config, images = tower.config, frames_of(sizes, tower.config.window_kernel_size[0])
        width = sum(rows * columns for rows, columns in images) * config.patch_size
        pixels = noise_for(tower, (1, config.num_channels, config.patch_size, width))
        return pixels, torch.tensor(images, device=pixels.device)

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        sizes, side = rows_of(keywords.get("target_sizes"), 2), tower.config.patch_size
        return None if sizes is None else Images(pixels, 3, [Image(1, h * w * side, h * w) for h, w in sizes])

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        ops, tower, sizes = torch.ops.vitops, call.tower, call.keywords["target_sizes"].to(call.pixels.device)
        count, side = call.pixels.shape[3] // tower.config.patch_size, tower.embeddings.num_patches_per_side
        grid = F.pad(sizes, (1, 0), value=1)
        positions = ops.grid_positions(grid, count, 1)
        fractions = positions[:, 1:] / sizes[image_of(positions)]
        # These are stock's floats, whose last bit places a patch on a boundary. `export_onnx` makes a table of them.
        boundaries = torch.arange(1 / side, 1.0, 1 / side, device=grid.device)
        row, column = torch.bucketize(fractions, boundaries, right=True).unbind(1)
        groups = [{"position_ids": row * side + column}]
        if call.keywords.get("use_vit_merger", True) and 0 <= tower.config.insert_layer_id < len(tower.encoder.layers):
            window = tower.vit_merger.window_kernel_size[0]
            order, _ = ops.grid_windows(ops.grid_checked(grid, count, window), count, 1, window)
            offsets = torch.arange(count // window**2 + 1, dtype=torch.int32, device=grid.device) * window**2
            groups.append({"window_index": order, "cu_window_seqlens": offsets})
        return groups


@dataclass(frozen=True)
class Cropped(StockBookkeeping):
    """The tower crops and joins images that are padded to one size. Unless set to flash, it builds a T by T mask."""

    names: ClassVar[tuple[str, ...]] = ("image_sizes",)

    def rewritten(self, call: Pass) -> Any:
        tower, keywords = call.tower, self.marked(call)
        wanted = {name for name in _RECORDED if is_set(keywords.get(name, getattr(tower.config, name, None)))}
        if keywords is call.keywords or "output_attentions" in wanted or not call.is_readable:
            return call.run(call.pixels, call.keywords)
        if is_set(getattr(tower.config, "is_causal", None)) or not call.watch.is_attention_plain(keywords):
            return call.run(call.pixels, call.keywords)
        if wanted:
            call.watch.install_output_hooks()
        twin = copy.copy(tower)
        vars(twin)["config"] = Renamed(tower.config, self)
        return type(tower).forward(twin, call.pixels, **keywords)

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        sizes, side = rows_of(keywords.get("image_sizes"), 2), tower.config.patch_size
        return None if sizes is None else Images(pixels, 0, [Image(1, 1, (h // side) * (w // side)) for h, w in sizes])

    def name_for(self, stock_name: str) -> str:
        """Under this name in its config, the tower hands on offsets, and builds no mask."""
        return SELECTED_PACKED_NAME

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        images = frames_of(sizes, tower.config.patch_size)
        pixels = noise_for(tower, (len(images), tower.config.num_channels, *map(max, zip(*images, strict=True))))
        return pixels, torch.tensor(images)


_RECORDED = ("output_hidden_states", "output_attentions")


@dataclass(frozen=True)
class PackedOrWhole(StockBookkeeping):
    """The tower takes patches with `image_grid_hw`, or without it a batch of whole images."""

    names: ClassVar[tuple[str, ...]] = ("image_grid_hw",)

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        sizes = rows_of(keywords.get("image_grid_hw"), 2)
        return None if sizes is None else Images(pixels, 0, [Image(1, h * w, h * w) for h, w in sizes])

    def examples(self, tower: Any) -> list[tuple[Tensor, Arguments]]:
        side = tower.config.patch_size
        return [*super().examples(tower), (noise_for(tower, (2, tower.config.num_channels, 2 * side, 3 * side)), {})]

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        config, images = tower.config, frames_of(sizes)
        count = sum(rows * columns for rows, columns in images)
        pixels = noise_for(tower, (count, config.num_channels * config.patch_size**2))
        return pixels, torch.tensor(images, device=pixels.device)
