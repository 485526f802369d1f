"""A batch of tiles of one size, `[B, channels, height, width]`, with a mask of the patches that are not padding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from einops import reduce
from torch import Tensor

from vitops._internals.torch import assert_on_device
from vitops.integrations.arguments import Arguments
from vitops.integrations.attention.choice import was_steered
from vitops.integrations.transformers import marks
from vitops.integrations.transformers.graphs import BUCKETS
from vitops.integrations.transformers.implementations import implementation_of
from vitops.integrations.transformers.inspection import is_recording
from vitops.integrations.transformers.layouts.layout import (
    Exported,
    Images,
    Layout,
    Pass,
    Program,
    Size,
    batch_of,
    frames_of,
)
from vitops.integrations.transformers.miniature import noise_for
from vitops.integrations.transformers.watch import Watch
from vitops.integrations.watching import is_readable
from vitops.kernels.choice import registry
from vitops.kernels.known_offsets import Bounds, known, noted


@dataclass(frozen=True)
class Tiles(Layout):
    names: ClassVar[tuple[str, ...]] = ("patch_attention_mask",)

    def rewritten(self, call: Pass) -> Any:
        return call.run(call.pixels, call.keywords) if call.is_readable else call.run_traced(call.pixels, call.keywords)

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        # A tile is an image, or a row of patches.
        return batch_of(pixels, pixels.shape[1:].numel() // math.prod(patch_shape)) if pixels.dim() > 2 else None

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {"encoder": encode}

    def examples(self, tower: Any) -> list[tuple[Tensor, Arguments]]:
        pixels, mask = self.inputs(tower, [(1, 3, 5), (1, 2, 4), (1, 3, 1)])
        return [(pixels, {"patch_attention_mask": mask}), (pixels, {})]

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        """Random tiles that hold this many rows and columns of patches, each padded to the largest."""
        config, tiles = tower.config, frames_of(sizes)
        rows, columns = map(max, zip(*tiles, strict=True))
        shape = (len(tiles), config.num_channels, rows * config.patch_size, columns * config.patch_size)
        pixels = noise_for(tower, shape)
        mask = pixels.new_zeros((len(tiles), rows, columns), dtype=torch.bool)
        for tile, (height, width) in zip(mask, tiles, strict=True):
            tile[:height, :width] = True
        return pixels, mask

    def from_processor(self, tower: Any, features: Mapping[str, Tensor]) -> tuple[Tensor, Arguments]:
        pattern, size = "image tile (row a) (column b) -> (image tile) row column", tower.config.patch_size
        mask = reduce(features["pixel_attention_mask"].bool(), pattern, "any", a=size, b=size)
        return features["pixel_values"].flatten(0, 1), {"patch_attention_mask": mask}

    def program(self, tower: Any) -> Program:
        return Program(_Exported(tower), self.inputs(tower, [(1, 5, 7), (1, 2, 3)]), ((0, 2, 3), (0, 1, 2)))


class _Exported(Exported):
    def forward(self, pixels: Tensor, patch_attention_mask: Tensor) -> dict[str, Any]:  # type: ignore[override]
        # ONNX Runtime's shape inference stops unless the mask's sizes are written in terms of the pixels'.
        tower: Any = self.tower
        rows, columns = (size // tower.config.patch_size for size in pixels.shape[2:])
        given = torch.full((), patch_attention_mask.shape[1], dtype=torch.int64, device=pixels.device)
        assert_on_device(given == rows, "patch_attention_mask must have a row for each row of patches")
        return self.outputs(pixels, patch_attention_mask=patch_attention_mask.reshape(pixels.shape[0], rows, columns))


def encode(encoder: Any, watch: Watch, /, inputs_embeds: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
    """The encoder's `forward`, with the mask turned into segments once for all the layers."""
    mask, implementation = attention_mask, implementation_of(encoder.config)
    is_left_to_sdpa = implementation == "sdpa" and not watch.has_compiled_blocks and _is_sdpa_less_work(inputs_embeds)
    if inputs_embeds.dim() == 3 and not is_left_to_sdpa and not watch.gives_way() and watch.is_route_unobserved():
        if isinstance(mask, Tensor) and watch.is_in_traced_pass:
            real: Tensor | None = _real_tokens_in_a_trace(mask)
        else:
            real = marks.real_tokens(mask, inputs_embeds, implementation)
        if mask is None or real is not None:
            may_read = not watch.is_in_traced_pass and is_readable(inputs_embeds)
            mask = marks.segments_of(real, inputs_embeds, implementation, may_read=may_read)._replace(mask=mask)
            if watch.has_compiled_blocks:
                mask = marks.as_if_padded(mask, inputs_embeds, implementation)
            if may_read and (outputs := _replayed(encoder, watch, inputs_embeds, mask, kwargs)) is not None:
                return outputs
            mask = mask.before_a_move() if may_read else mask
    return type(encoder).forward(encoder, inputs_embeds=inputs_embeds, attention_mask=mask, **kwargs)


def _is_sdpa_less_work(states: Tensor) -> bool:
    """On a GPU it takes all the tiles in one call, where to read their mask would wait and to drop keys would copy."""
    return not states.is_cpu and is_readable(states) and not was_steered() and not registry.has_plugin()


def _real_tokens_in_a_trace(mask: Tensor) -> Tensor:
    """The tower has built this mask itself, so it hides padding alone, and one query's row of it tells all."""
    row = mask if mask.dim() == 2 else mask[:, 0, 0]
    if not row.is_floating_point():
        return row.bool()
    assert_on_device((row == 0).any(1).all(), "with eager attention, each tile needs a real patch")
    return row == 0


def _replayed(encoder: Any, watch: Watch, states: Tensor, segments: marks.Segments, keywords: Arguments) -> Any:
    """Tiles come in few shapes, so each is a bucket of its own. It returns None if this one has no graph."""
    graphs = watch.graphs_for(states)
    # Hidden states are recorded by hooks, for a caller that is outside the graph.
    if graphs is None or states.shape[0] * states.shape[1] > BUCKETS[-1] or is_recording():
        return None
    tensors = {name: x for name, x in segments._replace(mask=None)._asdict().items() if x is not None}
    keys, tokens = segments.key_offsets, states.shape[1]
    # Tiles with any padding share a graph, if a kernel can read their lengths on the device.
    if keys is not None and (found := known(keys)) and found.shortest < tokens and graphs.can_vary_offsets(states):
        tensors["key_offsets"] = noted(keys.detach(), Bounds(None, min(found.shortest, 1), tokens))

    def run(given: Arguments) -> Any:
        mask = marks.Segments(**{name: given[name] for name in tensors})
        return type(encoder).forward(encoder, inputs_embeds=given["states"], attention_mask=mask, **keywords)

    return graphs.run(run, tensors | {"states": states}, keywords)
