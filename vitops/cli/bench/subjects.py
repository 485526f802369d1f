"""The towers that are timed, with their inputs, their arithmetic, and a form of one fixed shape for other runtimes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops.cli import towers
from vitops.cli.bench import workloads
from vitops.cli.bench.peers.peer import batches, runs_of
from vitops.integrations.transformers.miniature import noise_for


@dataclass(frozen=True)
class Subject:
    stock: Any
    blocks: nn.ModuleList
    inputs: Sequence[Tensor]  # the pixels first
    heads: int
    lengths: Sequence[Sequence[int]]  # of each block's segments
    flops: float
    fixed: Callable[[], nn.Module]  # in float32, from the pixels alone to the stock tower's outputs


def of(workload: str, dtype: torch.dtype, device: torch.device, depth: int, patches: int | None) -> Subject:
    if workload == workloads.TILES:
        stock = towers.random_tower_of_tiles(dtype, device)
        side, channels = stock.config.image_size, stock.config.num_channels
        tiles = 2 if patches is None else max(round(patches / (side // stock.config.patch_size) ** 2), 1)
        pixels = noise_for(stock, (tiles, channels, side, side))
        return of_tiles(stock, pixels)
    is_long = workload == workloads.LONG_VIDEO
    grids = workloads.long_video(patches) if is_long else workloads.scaled(workloads.GPU_GRIDS[workload], patches)
    return _qwen(towers.random_tower(depth, dtype, device), grids)


def _flops(width: int, lengths: Sequence[Sequence[int]], rows: dict[nn.Module, int]) -> float:
    weights = sum(
        count * each.numel() for module, count in rows.items() for each in module.parameters() if each.dim() > 1
    )
    return 2 * weights + 4 * width * sum(length**2 for each in lengths for length in each)


def _qwen(stock: Any, grids: list[workloads.Grid]) -> Subject:
    inputs, config = towers.random_inputs(stock, grids), stock.config
    windowed = [index not in config.fullatt_block_indexes for index in range(config.depth)]
    lengths = [[length for grid in grids for length in workloads.lengths_of(grid, each)] for each in windowed]
    tokens = len(inputs[0])
    rows = {stock.patch_embed: tokens, stock.blocks: tokens, stock.merger: tokens // config.spatial_merge_size**2}
    fixed = partial(_FixedQwen, stock, inputs[1], lengths)
    return Subject(
        stock,
        stock.blocks,
        inputs,
        config.num_heads,
        lengths,
        _flops(config.hidden_size, lengths, rows),
        fixed,
    )


class _FixedQwen(nn.Module):
    """The bookkeeping is constant, and all windows of one size are one batch: the best case for a runtime."""

    def __init__(self, stock: Any, grid: Tensor, lengths: Sequence[Sequence[int]]) -> None:
        from transformers import vision_utils

        super().__init__()
        self.tower = tower = copy.deepcopy(stock).float()
        merge = tower.spatial_merge_size
        order, _ = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        # Both kinds of block take the tokens in any order that keeps each frame together.
        frame = torch.arange(len(lengths[-1])).repeat_interleave(torch.tensor(lengths[-1]))[:: merge**2]
        size = torch.tensor(lengths[0]).repeat_interleave(torch.tensor(lengths[0]))[:: merge**2]
        by_size = (frame * (size.max() + 1) + size).argsort(stable=True)
        self.runs = runs_of(size[by_size].repeat_interleave(merge**2).tolist())
        self.runs = [(count // length, length) for count, length in self.runs]
        self.frames, self.is_full = runs_of(lengths[-1]), [each == lengths[-1] for each in lengths]
        self.order = (order[by_size, None] * merge**2 + torch.arange(merge**2)).flatten()
        self.to_stock, self.to_merged = (
            (by_size.argsort()[:, None] * merge**2 + torch.arange(merge**2)).flatten(),
            order[by_size].argsort(),
        )
        positions = vision_utils.get_vision_position_ids(grid, merge)[self.order]
        (rotary,) = (each for each in tower.children() if hasattr(each, "inv_freq"))  # its name varies by release
        self.tables = [table.detach() for table in rotary(torch.empty(0), positions)]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

        x = F.linear(pixels, self.tower.patch_embed.proj.weight.flatten(1))[self.order]
        for block, is_full in zip(self.tower.blocks, self.is_full, strict=True):
            q, k, v = block.attn.qkv(block.norm1(x)).unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
            groups = batches(self.frames if is_full else self.runs, *apply_rotary_pos_emb_vision(q, k, *self.tables), v)
            heads_first = [[each.transpose(1, 2) for each in group] for group in groups]
            outs = [F.scaled_dot_product_attention(q, k, v) for q, k, v in heads_first]
            x = x + block.attn.proj(torch.cat([out.transpose(1, 2).reshape(-1, x.shape[1]) for out in outs]))
            x = x + block.mlp(block.norm2(x))
        return x[self.to_stock], self.tower.merger(x)[self.to_merged]


def of_tiles(stock: Any, pixels: Tensor) -> Subject:
    config, blocks = stock.config, stock.encoder.layers
    each = (config.image_size // config.patch_size) ** 2
    tiles = len(pixels)
    lengths = [[each] * tiles] * len(blocks)
    flops = _flops(config.hidden_size, lengths, dict.fromkeys((stock.embeddings.patch_embedding, blocks), tiles * each))
    return Subject(
        stock,
        blocks,
        [pixels],
        config.num_attention_heads,
        lengths,
        flops,
        partial(_FixedTiles, stock, pixels),
    )


class _FixedTiles(nn.Module):
    def __init__(self, stock: Any, pixels: Tensor) -> None:
        super().__init__()
        self.tower, blank, side = copy.deepcopy(stock).float(), pixels[:1] * 0, stock.embeddings.num_patches_per_side
        whole = torch.ones(1, side, side, dtype=torch.bool)
        self.positions = (stock.embeddings(blank, whole) - stock.embeddings.patch_embedding.bias).detach().float()

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        x = self.tower.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2) + self.positions
        for block in self.tower.encoder.layers:
            x = block(x, None)
        return (self.tower.post_layernorm(x),)
