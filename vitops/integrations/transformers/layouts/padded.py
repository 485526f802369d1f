"""A batch of patches, `[B, N, values]`, in which each image is padded to one length."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

from vitops.integrations.arguments import Arguments
from vitops.integrations.transformers import marks
from vitops.integrations.transformers.inspection import is_recording
from vitops.integrations.transformers.layouts.layout import Images, Layout, Pass, Size, batch_of, frames_of
from vitops.integrations.transformers.layouts.tiles import Tiles
from vitops.integrations.transformers.miniature import noise_for
from vitops.integrations.transformers.watch import Watch
from vitops.integrations.watching import is_readable
from vitops.kernels.known_offsets import known_offsets


@dataclass(frozen=True)
class Shaped(Tiles):
    """The patches come with a mask, and with each image's rows and columns."""

    names: ClassVar[tuple[str, ...]] = ("pixel_attention_mask", "spatial_shapes")
    why_not_whole: str | None = "a trace of its pooling head holds for one image or for several, not both"

    examples, from_processor = Layout.examples, Layout.from_processor

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        images = frames_of(sizes)
        pixels, real = _padded(tower, images, 1)
        return pixels, real.int(), torch.tensor(images, device=pixels.device)


@dataclass(frozen=True)
class Positioned(Layout):
    """The patches come with their columns and rows, which are -1 for padding."""

    names: ClassVar[tuple[str, ...]] = ("pixel_position_ids",)
    why_not_whole: str | None = "it takes a square root of its input's length, and drops the padding from its output"

    def rewritten(self, call: Pass) -> Any:
        return call.run(call.pixels, call.keywords)

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        return batch_of(pixels, pixels.shape[1]) if pixels.dim() == 3 else None

    def real_patches(self, keywords: Arguments) -> list[int] | None:
        places = keywords.get("pixel_position_ids")
        return (places != -1).any(2).sum(1).tolist() if isinstance(places, Tensor) and places.dim() == 3 else None

    def replacements(self) -> dict[str, Callable[..., Any]]:
        return {"encoder": _encode_positioned}

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        pooled = tower.config.pooling_kernel_size
        images = frames_of(sizes, pooled)
        pixels, real = _padded(tower, images, pooled**2)
        index = torch.arange(real.shape[1], device=real.device)
        positions = torch.stack([torch.stack([index % width, index // width], dim=1) for _, width in images])
        return pixels, positions.masked_fill(~real[:, :, None], -1)


def _padded(tower: Any, images: list[tuple[int, int]], spare: int) -> tuple[Tensor, Tensor]:
    counts = [rows * columns for rows, columns in images]
    pixels = noise_for(tower, (len(images), max(counts) + spare, 3 * tower.config.patch_size**2))
    return pixels, (torch.arange(pixels.shape[1]) < torch.tensor(counts)[:, None]).to(pixels.device)


def _encode_positioned(
    encoder: Any,
    watch: Watch,
    /,
    inputs_embeds: Tensor,
    attention_mask: Any,
    pixel_position_ids: Any = None,
    **kwargs: Any,
) -> Any:
    """The blocks get the real patches alone, since the tower drops the padding from its output."""
    given = {"inputs_embeds": inputs_embeds, "pixel_position_ids": pixel_position_ids}
    real = attention_mask
    is_padding = getattr(real, "dtype", None) == torch.bool and real.shape == inputs_embeds.shape[:-1]
    # Recorded hidden states must have stock's shape.
    may_pack = is_padding and is_readable(inputs_embeds) and not is_recording() and "max_seqlen" not in kwargs
    counts = real.sum(1).tolist() if may_pack and real.dim() == 2 and watch.may_skip_padding(kwargs) else []
    if not counts or not all(counts):
        return type(encoder).forward(encoder, attention_mask=attention_mask, **given, **kwargs)
    places = real.flatten().nonzero()[:, 0]
    packed = {name: x.flatten(0, 1).index_select(0, places)[None] for name, x in given.items()}
    segments = marks.Segments(known_offsets([0, *accumulate(counts)], real.device)).before_a_move()
    outputs = type(encoder).forward(encoder, **packed, attention_mask=None, max_seqlen=segments, **kwargs)
    states = outputs.last_hidden_state[0]
    whole = states.new_zeros(real.numel(), states.shape[1]).index_copy_(0, places, states)
    return type(outputs)(last_hidden_state=whole.unflatten(0, real.shape))
