"""All that depends on how a tower is fed."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vitops.integrations.arguments import Arguments
from vitops.integrations.transformers.marks import Unchecked
from vitops.integrations.transformers.watch import Watch

Size = tuple[int, int, int]  # the frames, and the rows and columns of the tower's output tokens


@dataclass(frozen=True)
class Pass:
    """One call of a patched tower."""

    tower: Any
    pixels: Tensor
    keywords: Arguments  # its other arguments
    watch: Watch
    patch_shape: tuple[int, ...]
    is_readable: bool  # False while the pass is traced or captured.

    def run(self, pixels: Tensor, keywords: Arguments) -> Any:
        return type(self.tower).forward(self.tower, pixels, **keywords)

    def run_traced(self, pixels: Tensor, keywords: Arguments) -> Any:
        """Run with a flag that tells our modules that the tower has made their inputs, which they cannot read."""
        self.watch.is_in_traced_pass = True
        try:
            return self.run(pixels, keywords)
        finally:
            self.watch.is_in_traced_pass = False


@dataclass(frozen=True)
class Program:
    """The arguments for `torch.export`."""

    module: nn.Module
    example: tuple[Tensor, ...]
    dynamic_dims: tuple[tuple[int, ...], ...]


class Image(NamedTuple):
    """An image, a tile or a clip."""

    frames: int
    extent: int  # This and the next are of one frame: its length in the pixels, and its patches.
    patches: int


class Images(NamedTuple):
    """An input as images that lie one after another, along `dim` of its pixels."""

    pixels: Tensor
    dim: int
    sizes: list[Image]


class Layout(ABC):
    names: ClassVar[tuple[str, ...]]  # These name the tower's inputs after the first.
    dynamic_dims: ClassVar[tuple[tuple[int, ...], ...]]  # There is one tuple for each input.
    why_not_whole: str | None = None  # why only its blocks compile, and why it does not export

    def forward(self, call: Pass) -> Any:
        return call.run(call.pixels, call.keywords) if call.watch.gives_way() else self.rewritten(call)

    @abstractmethod
    def rewritten(self, call: Pass) -> Any:
        """The tower's own `forward`, handed what it cannot work out in a trace."""

    def images(self, tower: Any, pixels: Tensor, keywords: Arguments, patch_shape: tuple[int, ...]) -> Images | None:
        """Where the input may be cut, or None if it has an unusual form. Each of `names` has a row an image."""
        return None

    def real_patches(self, keywords: Arguments) -> list[int] | None:
        """How many patches of each image the blocks get, if they skip its padding."""
        return None

    def route(self) -> tuple[str, ...]:
        """The modules that see what `forward` hands over, besides the rotary one and those around the blocks."""
        return ()

    def replacements(self) -> dict[str, Callable[..., Any]]:
        """A pattern of paths names a `forward` to replace, and `path:name` another method. Each gets the `Watch`."""
        return {}

    @abstractmethod
    def inputs(self, tower: Any, sizes: list[Size]) -> tuple[Tensor, ...]:
        """Random pixels, and the inputs in `names`."""

    def examples(self, tower: Any) -> list[tuple[Tensor, Arguments]]:
        """Small pixels and keywords that between them reach every branch of `forward`."""
        pixels, *others = self.inputs(tower, [(1, 5, 6), (2, 2, 1), (1, 3, 3)])
        return [(pixels, dict(zip(self.names, others, strict=True)))]

    def from_processor(self, tower: Any, features: Mapping[str, Tensor]) -> tuple[Tensor, Arguments]:
        """The tower's pixels and keywords, from its image processor's output."""
        found = {name: features.get(name, features.get(f"image_{name.removeprefix('pixel_')}")) for name in self.names}
        return features["pixel_values"], {name: torch.as_tensor(x) for name, x in found.items() if x is not None}

    def program(self, tower: Any) -> Program:
        return Program(Exported(tower, self.names), self.inputs(tower, [(1, 2, 3), (1, 4, 2)]), self.dynamic_dims)


def rows_of(sizes: Any, columns: int) -> list[list[int]] | None:
    """The values of a tower's grid or sizes, if they are integers in that many columns."""
    try:
        rows = [list(map(operator.index, row)) for row in (sizes.tolist() if isinstance(sizes, Tensor) else sizes)]
    except TypeError:
        return None
    return rows if all(len(row) == columns for row in rows) else None


def batch_of(pixels: Tensor, patches: int) -> Images:
    return Images(pixels, 0, [Image(1, 1, patches)] * len(pixels))


def frames_of(sizes: list[Size], scale: int = 1) -> list[tuple[int, int]]:
    """The height and width of each frame, for a tower that takes no video."""
    return [(rows * scale, columns * scale) for frames, rows, columns in sizes for _ in range(frames)]


def patch_shape(tower: Any) -> tuple[int, ...]:
    """The shape of a patch by the first layer that sees one, since real configs carry sizes that the tower ignores."""
    layers = [each for each in tower.modules() if isinstance(each, nn.Conv2d | nn.Conv3d) and each.groups == 1]
    if not layers:
        return (next(each.in_features for each in tower.modules() if isinstance(each, nn.Linear)),)
    return (layers[0].in_channels, *layers[0].kernel_size)


class Exported(nn.Module):
    """A tower as it is exported. A subclass may give the program's inputs other names."""

    def __init__(self, tower: nn.Module, names: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.tower, self.names, self.dtype = tower, names, next(tower.parameters()).dtype

    def forward(self, pixels: Tensor, second: Tensor, third: Tensor | None = None) -> dict[str, Any]:
        return self.outputs(pixels, **dict(zip(self.names, (second, third), strict=False)))

    def outputs(self, pixels: Tensor, **keywords: Tensor | None) -> dict[str, Any]:
        # A copy takes pixels of any dtype. Export would turn `to` into an assertion that they have the example's.
        pixels = pixels.new_empty(pixels.shape, dtype=self.dtype).copy_(pixels)
        # A program that returned a `ModelOutput` would load only with transformers imported.
        return dict(self.tower(pixels, **keywords, return_dict=True))


@dataclass(frozen=True)
class StockBookkeeping(Layout):
    """Towers that do their own bookkeeping wherever it can be read. In a trace, a subclass hands it to them."""

    carriers: tuple[str, ...] = ()  # These modules outside the blocks see the tower's keywords or its tables.
    why_not_whole: str | None = None

    def rewritten(self, call: Pass) -> Any:
        keywords = self.marked(call)
        if call.is_readable or self.why_not_whole or any(keywords.get(name) is None for name in self.names):
            return call.run(call.pixels, keywords)
        for group in self.bookkeeping(call):  # A tower uses a group only if it is given all of it.
            if any(keywords.get(name) is None for name in group):
                keywords = keywords | group
        return call.run_traced(call.pixels, keywords | self.stand_ins(call))

    def marked(self, call: Pass) -> Arguments:
        if call.keywords.get("max_seqlen") is None and call.watch.is_route_unobserved():
            return call.keywords | {"max_seqlen": Unchecked()}
        return call.keywords

    def route(self) -> tuple[str, ...]:
        return self.carriers

    def bookkeeping(self, call: Pass) -> list[Arguments]:
        """Groups of keywords, with no size that comes from a value unless an output's does."""
        return []

    def stand_ins(self, call: Pass) -> Arguments:
        """The keywords that replace some of the caller's inputs in a trace."""
        return {}


def image_of(positions: Tensor) -> Tensor:
    """Each patch's row of the grid, from its frame, row and column."""
    return (positions.sum(1) == 0).long().cumsum(0) - 1


def starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts
