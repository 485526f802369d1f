"""Towers that do their own bookkeeping wherever it can be read. In a trace, a subclass hands it to them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.layouts.layout import Layout, Pass
from vitops.integrations.transformers.parts.marks import Unchecked


@dataclass(frozen=True)
class Own(Layout):
    carriers: tuple[str, ...] = ()  # the modules outside the blocks that see the tower's keywords, or its tables
    why_not_whole: str | None = None

    def forward(self, call: Pass) -> Any:
        keywords = self.marked(call)
        if call.is_readable or self.why_not_whole or any(keywords.get(name) is None for name in self.names):
            return call.run(call.pixels, keywords)
        for group in self.bookkeeping(call):  # a tower uses a group only if it is given all of it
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
        """In place of the caller's inputs, in a trace."""
        return {}


def image_of(positions: Tensor) -> Tensor:
    """Each patch's row of the grid, from its frame, row and column."""
    return (positions.sum(1) == 0).long().cumsum(0) - 1


def starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts
