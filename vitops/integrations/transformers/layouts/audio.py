"""Mel frames, which the encoder cuts into chunks."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vitops.integrations.transformers.layouts.layout import Size
from vitops.integrations.transformers.layouts.own import Own
from vitops.integrations.transformers.miniature import noise_for


@dataclass(frozen=True)
class Clips(Own):
    """End to end, `[bins, frames]`, with their lengths."""

    names: ClassVar[tuple[str, ...]] = ("feature_lens",)
    is_audio: ClassVar[bool] = True
    why_not_whole: str | None = "it counts its chunks from the clips' lengths"

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        lengths = [9 + 31 * math.prod(size) for size in sizes]
        features = noise_for(tower, (tower.config.num_mel_bins, sum(lengths)))
        return features, torch.tensor(lengths, device=features.device)


@dataclass(frozen=True)
class PaddedClips(Clips):
    """A batch, `[clips, bins, frames]`, with a mask."""

    names: ClassVar[tuple[str, ...]] = ("input_features_mask",)

    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        (_, lengths), chunk = super().inputs(tower, sizes), 2 * tower.config.n_window
        frames = -(-int(lengths.max()) // chunk) * chunk
        mask = torch.arange(frames, device=lengths.device) < lengths[:, None]
        return noise_for(tower, (len(lengths), tower.config.num_mel_bins, frames)), mask.long()
