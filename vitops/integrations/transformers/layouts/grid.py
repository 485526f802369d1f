"""Patches of many images in one sequence, with `grid_thw`: the frames, rows and columns of each."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from vitops.integrations.arguments import Arguments, map_tensors
from vitops.integrations.transformers.graphs import BUCKETS
from vitops.integrations.transformers.layouts.dummy_image import filled, with_dummy_image, without_dummy_image
from vitops.integrations.transformers.layouts.layout import (
    Exported,
    Image,
    Images,
    Layout,
    Pass,
    Program,
    Size,
    patch_shape,
    rows_of,
)
from vitops.integrations.transformers.marks import Trusted
from vitops.integrations.transformers.miniature import noise_for
from vitops.integrations.transformers.watch import Watch
from vitops.integrations.watching import ANY_MODE, is_readable, why_watched
from vitops.kernels import devices
from vitops.kernels.flash.contract import WINDOW
from vitops.kernels.flash.segments import FEW_SEGMENTS
from vitops.kernels.known_offsets import Bounds, known, known_offsets, noted
from vitops.meta.grid import check_grid_values

# A tower takes these keywords in place of reading the grid. It uses a group only if it is given all of it.
_POSITIONS = ("position_ids",)
_OFFSETS = ("cu_seqlens",)
_WINDOWS = ("window_index", "cu_window_seqlens")
_TAPS = ("interp_indices", "interp_weights")

_MAX_CACHED_PATCHES = 8192
# This counts real and blank images. Up to this many segments, a flash kernel needs no bound on their lengths.
_BUCKET_IMAGES = FEW_SEGMENTS


@dataclass(frozen=True)
class Grid(Layout):
    names: ClassVar[tuple[str, ...]] = ("grid_thw",)
    windows: bool = False
    # This names the module with `num_grid_per_side`, if the tower takes interpolation taps. The tower itself is "".
    position_table: str | None = None
    # This names a module that resamples a position table by itself, reading lengths back out of the offsets.
    resampler: str | None = None
    raster: bool = False  # Patches come row by row, and not merged token by merged token.
    clips: bool = False  # Attention spans a whole video, and time is a third rotary axis.
    patch_dim: int = 0  # This dimension counts the patches. With 1, the pixels are [1, T, channels, height, width].

    def rewritten(self, call: Pass) -> Any:
        pixels, keywords, grid_thw = call.pixels, call.keywords, call.keywords.get("grid_thw")
        missing = [group for group in self._groups() if any(keywords.get(name) is None for name in group)]
        if grid_thw is None or not missing:
            return call.run(pixels, self._with_hints(call, keywords, is_trusted=False))
        if not isinstance(grid_thw, Tensor):
            raise TypeError(f"grid_thw must be a tensor of shape [images, 3], got {type(grid_thw).__name__}")
        patches, merge_size = self._count(pixels, math.prod(call.patch_shape)), self._merge_size(call.tower)
        is_all_ours = len(missing) == len(self._groups())
        is_trusted = is_all_ours and call.watch.is_route_unobserved()

        # Stock code cannot reshape zero patches, and a program must not assume that its sizes exceed one. A count
        # that is not whole merged tokens is an error, which a trace must live through for the grid op to report.
        is_exported = not call.is_readable and torch.compiler.is_exporting() and is_trusted
        is_padded = (is_exported and call.watch.is_all_unobserved()) or patches == 0 or patches % merge_size**2 != 0
        if is_padded:
            pixels, grid_thw = with_dummy_image(self._by_patch(call, patches), grid_thw, self.patch_dim, merge_size)
            patches, missing = pixels.shape[self.patch_dim], self._groups()

        if call.is_readable:
            on_host = grid_thw.cpu()
            check_grid_values(on_host, patches, merge_size)
            # The tower's own bookkeeping waits for its device several times, and kernels learn nothing from it.
            if is_trusted and not is_padded and (outputs := self._replayed(call, on_host, patches)) is not None:
                return outputs
            worked_out = self._bookkeeping(call.tower, on_host, patches, missing) if is_trusted or is_padded else {}
            worked_out = _on_device(worked_out, call, is_trusted)
            if not worked_out or self.resampler:
                grid_thw = grid_thw.to(pixels.device)
        else:
            grid_thw = grid_thw.to(pixels.device)
            worked_out = self._bookkeeping(call.tower, grid_thw, patches, missing)
        keywords = keywords | worked_out | {"grid_thw": grid_thw}
        run = call.run_traced if self.resampler and not call.is_readable and _OFFSETS in missing else call.run
        outputs = run(pixels, self._with_hints(call, keywords, is_trusted))
        return without_dummy_image(outputs, patches, merge_size) if is_padded else outputs

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        grid, count = rows_of(keywords.get("grid_thw"), 3), self._count(pixels, math.prod(patch_shape))
        if grid is None or pixels.numel() != count * math.prod(patch_shape):
            return None
        by_patch = (
            pixels.flatten(0, 1).unsqueeze(0) if self.patch_dim else pixels.reshape(count, math.prod(patch_shape))
        )
        return Images(by_patch, self.patch_dim, [Image(frames, h * w, h * w) for frames, h, w in grid])

    def route(self) -> tuple[str, ...]:
        return (self.position_table,) if self.position_table else ()

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {self.resampler: _resample_per_image} if self.resampler else {}

    def examples(self, tower: Any) -> list[tuple[Tensor, Arguments]]:
        # Several windows, cut short at both edges; then a second image, or a video where stock takes one.
        pixels, grid_thw = self.inputs(tower, [(1, 5, 6), (1 if self.resampler else 2, 2, 1)])
        return [(pixels, {"grid_thw": grid_thw})]

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, Tensor]:
        """Random images of this many frames, and rows and columns of merged tokens."""
        merge_size = tower.config.spatial_merge_size
        rows = [(frames, height * merge_size, width * merge_size) for frames, height, width in sizes]
        pixels = noise_for(tower, (sum(map(math.prod, rows)), *patch_shape(tower)))
        grid_thw = torch.tensor(rows, dtype=torch.int64, device=pixels.device).view(-1, 3)
        return pixels.unsqueeze(0) if self.patch_dim else pixels.flatten(1), grid_thw

    def from_processor(self, tower: Any, features: Mapping[str, Tensor]) -> tuple[Tensor, Arguments]:
        pixels = features["pixel_values"]
        return pixels.unsqueeze(0) if self.patch_dim else pixels, {"grid_thw": features["image_grid_thw"]}

    def program(self, tower: Any) -> Program:
        return Program(_Exported(tower), self.inputs(tower, [(1, 2, 3)] * 2), ((self.patch_dim,), (0,)))

    def _groups(self) -> list[tuple[str, ...]]:
        taps = [] if self.position_table is None else [_TAPS]
        return [_POSITIONS, _OFFSETS, *([_WINDOWS] if self.windows else []), *taps]

    def _merge_size(self, tower: Any) -> int:
        return 1 if self.raster else tower.spatial_merge_size

    def _count(self, pixels: Tensor, patch_values: int) -> int:
        """Stock views the pixels as patches, whatever their shape."""
        if self.patch_dim:
            return pixels.shape[0] * pixels.shape[1]
        if pixels.dim() == 2 and (pixels.shape[1] == patch_values or pixels.shape[1] % patch_values != 0):
            return pixels.shape[0]
        return pixels.numel() // patch_values

    def _by_patch(self, call: Pass, patches: int) -> Tensor:
        if self.patch_dim:
            return call.pixels.flatten(0, 1).unsqueeze(0)
        return call.pixels if call.pixels.dim() == 2 else call.pixels.reshape(patches, math.prod(call.patch_shape))

    def _with_hints(self, call: Pass, keywords: Arguments, is_trusted: bool) -> Arguments:
        names = {"max_seqlen": "cu_seqlens"} | ({"max_window_seqlen": "cu_window_seqlens"} if self.windows else {})
        if is_trusted:
            found = {name: known(keywords[offsets]) if call.is_readable else None for name, offsets in names.items()}
            return keywords | {name: Trusted(known=found[name]) for name in names}
        if call.is_readable:
            return keywords
        # A tower that is set to flash attention would read them from the offsets.
        bound = self._count(call.pixels, math.prod(call.patch_shape))
        return keywords | {name: bound for name in names if keywords.get(name) is None}

    def _replayed(self, call: Pass, on_host: Tensor, patches: int) -> Any:
        """The outputs, from the graph of this very grid or of its bucket, or None if neither has one."""
        graphs = call.watch.graphs_for(call.pixels)
        if graphs is None or patches > BUCKETS[-1] or len(on_host) >= _BUCKET_IMAGES:
            return None
        keywords = {name: value for name, value in call.keywords.items() if name != "grid_thw"}

        def replayed(pixels: Tensor, grid: Tensor, count: int, describe: Callable[[Tensor], Tensor]) -> Any:
            inputs = self._bookkeeping(call.tower, grid, count, self._groups()) | {"grid_thw": grid, "pixels": pixels}
            inputs |= {name: describe(x) for name, x in inputs.items() if name.startswith("cu_")}
            return graphs.run(run, inputs, keywords)

        def run(tensors: Arguments) -> Any:
            given = self._with_hints(call, keywords | tensors, is_trusted=True)
            return call.run(given.pop("pixels"), given)

        pixels, has_buckets = self._by_patch(call, patches), graphs.can_vary_offsets(call.pixels)
        if graphs.has_own_graph(tuple(on_host.flatten().tolist()), has_buckets):
            outputs = replayed(pixels, on_host, patches, partial(_tight, device=on_host.device))
            if outputs is not None:
                return outputs
        if not has_buckets:
            return None
        merge_size = self._merge_size(call.tower)
        unit = merge_size**2
        room = (-(-next(size for size in BUCKETS if size >= patches) // unit) + _BUCKET_IMAGES) * unit
        pixels, grid = filled(pixels, on_host, self.patch_dim, merge_size, room, _BUCKET_IMAGES)
        outputs = replayed(pixels, grid, room, partial(_in_a_bucket, patches=room))
        return without_dummy_image(outputs, room, merge_size, (room - patches) // unit)

    def _bookkeeping(self, tower: Any, grid_thw: Tensor, patches: int, groups: list[tuple[str, ...]]) -> Arguments:
        """The tower's keywords. Empty segments pad the offsets to a length that follows from the count of patches."""
        run, tensors = partial(_grid_op, grid_thw, patches, merge_size := self._merge_size(tower)), {}
        if _POSITIONS in groups:
            positions = run("grid_positions")
            tensors["position_ids"] = positions if self.clips and tower.include_temporal else positions[:, 1:]
        if _OFFSETS in groups:
            tensors["cu_seqlens"] = run("grid_cu_seqlens", not (self.clips and tower.merge_temporal))
        if _WINDOWS in groups:
            window_size = tower.window_size // merge_size // tower.patch_size
            tensors["window_index"], tensors["cu_window_seqlens"] = run("grid_windows", window_size)
        if _TAPS in groups:
            table = getattr(tower, self.position_table) if self.position_table else tower
            how = table.num_grid_per_side, table.interpolation_mode, table.interpolation_align_corners
            tensors["interp_indices"], tensors["interp_weights"] = run("grid_interpolation", *how)
        return tensors


def _grid_op(grid_thw: Tensor, patches: int, merge_size: int, name: str, *options: Any) -> Any:
    """Beside a small input these ops take a good part of the time, so a caller gets copies of cached results."""
    is_watched = not is_readable(grid_thw) or has_torch_function((grid_thw,)) or why_watched(ANY_MODE)
    if is_watched or not grid_thw.is_cpu or not isinstance(patches, int) or patches > _MAX_CACHED_PATCHES:
        return getattr(torch.ops.vitops, name)(grid_thw, patches, merge_size, *options)
    return map_tensors(Tensor.clone, _cached(name, tuple(grid_thw.flatten().tolist()), patches, merge_size, *options))


@lru_cache(48)
def _cached(name: str, grid: tuple[int, ...], *arguments: Any) -> Any:
    return getattr(torch.ops.vitops, name)(torch.tensor(grid, dtype=torch.int64).view(-1, 3), *arguments)


class _Exported(Exported):
    def forward(self, pixels: Tensor, grid_thw: Tensor) -> dict[str, Any]:  # type: ignore[override]
        return self.outputs(pixels, grid_thw=grid_thw)


def _on_device(on_host: Arguments, call: Pass, is_trusted: bool) -> Arguments:
    """Move the bookkeeping to the device, and drop the empty segments that pad the offsets."""
    moved, device = {}, call.pixels.device
    for name, x in on_host.items():
        if not name.startswith("cu_"):
            moved[name] = devices.send(x, device)
        elif is_trusted:
            moved[name] = _tight(x, call.watch.device_for_offsets(device))
        else:
            moved[name] = x.unique_consecutive().to(device)
    return moved


def _tight(offsets: Tensor, device: torch.device) -> Tensor:
    return known_offsets(offsets.unique_consecutive().tolist(), device)


def _in_a_bucket(offsets: Tensor, patches: int) -> Tensor:
    """The offsets with bounds that many grids share, and that lead to the kernels which each would get alone."""
    lengths = offsets.diff()
    longest, count = int(lengths.max()), int(lengths.count_nonzero())
    if longest <= WINDOW:
        return noted(offsets, Bounds(patches, 0, WINDOW))
    # A flash kernel launches blocks for the longest segment in each one, so both counts stay near the true ones.
    count = max(2 * _BUCKET_IMAGES, 1 << (count - 1).bit_length())
    longest = patches if count == 2 * _BUCKET_IMAGES else 1 << (longest - 1).bit_length()
    return noted(offsets[: count + 1], Bounds(patches, 0, longest))


def _resample_per_image(
    module: Any, watch: Watch, /, embeddings: Tensor, lengths: Any, image_shapes: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The module takes each segment for a row of the grid, which padded offsets and a video's frames outnumber."""
    count = lengths.shape[0] if isinstance(lengths, Tensor) else len(lengths)
    if watch.is_in_traced_pass or (image_shapes is not None and count > image_shapes.shape[0]):
        lengths = image_shapes.prod(1)
    elif isinstance(lengths, Tensor):
        lengths = lengths.to(embeddings.device)
    return type(module).forward(module, embeddings, lengths, image_shapes, *args, **kwargs)
