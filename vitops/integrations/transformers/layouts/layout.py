"""All that depends on how a tower is fed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.watch import Watch


@dataclass(frozen=True)
class Pass:
    """One call of a patched tower."""

    tower: Any
    pixels: Tensor
    keywords: Arguments  # its other arguments
    watch: Watch
    patch_shape: tuple[int, ...]
    is_readable: bool  # false while the pass is traced or captured

    def run(self, pixels: Tensor, keywords: Arguments) -> Any:
        return type(self.tower).forward(self.tower, pixels, **keywords)

    def run_traced(self, pixels: Tensor, keywords: Arguments) -> Any:
        """A replaced module cannot read what it is given, and gets no keywords. So it learns here that it is ours."""
        self.watch.is_in_traced_pass = True
        try:
            return self.run(pixels, keywords)
        finally:
            self.watch.is_in_traced_pass = False


@dataclass(frozen=True)
class Program:
    """What `torch.export` needs."""

    module: nn.Module
    example: tuple[Tensor, ...]
    dynamic_dims: tuple[tuple[int, ...], ...]


class Layout(ABC):
    @abstractmethod
    def forward(self, call: Pass) -> Any:
        """The tower's own `forward`, handed what it cannot work out in a trace."""

    def route(self) -> tuple[str, ...]:
        """The modules that see what `forward` hands over, besides the rotary one and those around the blocks."""
        return ()

    def replacements(self) -> dict[str, Callable[..., Any]]:
        """A `forward` for each of these modules. It is given the tower's `Watch`."""
        return {}

    @abstractmethod
    def examples(self, tower: Any) -> list[tuple[Tensor, Arguments]]:
        """Small pixels and keywords that between them reach every branch of `forward`."""

    @abstractmethod
    def from_processor(self, tower: Any, features: Mapping[str, Tensor]) -> tuple[Tensor, Arguments]:
        """The tower's pixels and keywords, from its image processor's output."""

    @abstractmethod
    def program(self, tower: Any) -> Program: ...


def patch_shape(tower: Any) -> tuple[int, ...]:
    # Not from the config where that can be helped: real ones carry stray sizes that the tower ignores.
    embedding = next((each for each in tower.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)), None)
    if embedding is None:
        return (tower.config.in_channels * tower.config.patch_size**2,)
    return (embedding.in_channels, *embedding.kernel_size)


class Exported(nn.Module):
    """A subclass's `forward` names a program's inputs."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower, self.dtype = tower, next(tower.parameters()).dtype

    def outputs(self, pixels: Tensor, **keywords: Tensor) -> dict[str, Any]:
        # A copy takes pixels of any dtype. Export would turn `to` into an assertion that they have the example's.
        pixels = pixels.new_empty(pixels.shape, dtype=self.dtype).copy_(pixels)
        # A program that returned a `ModelOutput` would load only with transformers imported.
        return dict(self.tower(pixels, **keywords, return_dict=True))
