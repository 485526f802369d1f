"""A tower's input as parts that never see each other, and any list of those as an input of its own."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops.integrations.arguments import Arguments
from vitops.integrations.transformers.layouts.layout import Images


class Part(NamedTuple):
    """An image, a tile, a clip, or one frame of a clip."""

    image: int
    frames: int
    start: int  # This and the next are along the dimension at which the pixels are cut.
    extent: int
    patches: int


class Parts:
    def __init__(self, images: Images, keywords: Arguments, names: tuple[str, ...], *, by_frame: bool) -> None:
        """The keywords in `names` have a row for each image."""
        self._images, self._keywords = images, keywords
        self._names = [name for name in names if keywords.get(name) is not None]
        self.all: list[Part] = []
        start = 0
        for image, (frames, extent, patches) in enumerate(images.sizes):
            for count in [1] * frames if by_frame else [frames]:
                self.all.append(Part(image, count, start, count * extent, count * patches))
                start += count * extent

    def patches_in(self, indices: Sequence[int]) -> int:
        return sum(self.all[index].patches for index in indices)

    def piece(self, indices: Sequence[int]) -> tuple[Tensor, Arguments]:
        """The pixels and keywords of these parts alone. The pixels are a view if the parts are neighbours."""
        pixels, dim, sizes = self._images
        spans = [(self.all[run[0]].start, sum(self.all[index].extent for index in run)) for run in runs_of(indices)]
        views = [pixels.narrow(dim, *span) for span in spans]
        by_image = groupby((self.all[index] for index in indices), lambda part: part.image)
        frames = {image: sum(part.frames for part in parts) for image, parts in by_image}
        own = {name: _rows(self._keywords[name], list(frames)) for name in self._names}
        if any(count != sizes[image].frames for image, count in frames.items()):
            grid = own[self._names[0]]
            grid[:, 0] = grid.new_tensor(list(frames.values()))
        return views[0] if len(views) == 1 else torch.cat(views, dim), self._keywords | own


def _rows(value: Any, images: list[int]) -> Any:
    return [value[image] for image in images] if isinstance(value, list | tuple) else value[images]


def runs_of(indices: Sequence[int]) -> Iterator[list[int]]:
    """The runs of neighbours among rising indices."""
    for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        yield [index for _, index in run]


def are_whole(images: Images, keywords: Arguments, names: tuple[str, ...]) -> bool:
    """Whether the sizes fit the other inputs. If not, the whole input should meet the tower's own error."""
    pixels, dim, sizes = images
    counts = [len(keywords[name]) for name in names if keywords.get(name) is not None]
    adds_up = pixels.dim() > dim and sum(frames * extent for frames, extent, _ in sizes) == pixels.shape[dim]
    return adds_up and all(min(size) > 0 for size in sizes) and all(count == len(sizes) for count in counts)
