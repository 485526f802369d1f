"""On a CPU a large input is faster in pieces, so a patched tower cuts it where nothing could tell."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from vitops.integrations import overrides
from vitops.integrations.notices import Notices
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.layouts.layout import Layout, Pass
from vitops.integrations.transformers.split import obstacles, splitter
from vitops.integrations.transformers.split.rules import proved_rules


@dataclass
class AutoSplit:
    """Most programs never pass a large input, so the rules wait for the first."""

    layout: Layout
    notices: Notices
    cutter: Callable[[Pass], Any] | None = None
    is_asked: ClassVar[bool] = False

    def __call__(self, call: Pass) -> Any:
        is_large = call.pixels.numel() > 2 * splitter.auto_limit() * math.prod(call.patch_shape)
        if not is_large or not obstacles.is_unnoticed(call):
            return self.layout.forward(call)
        if self.cutter is None:
            try:
                rules = proved_rules(find_towers(call.tower)[0])
                self.cutter = partial(splitter.Splitter(self.layout, rules, self.notices), is_unnoticed=True)
            except Exception:  # A tower that cannot be cut simply is not.
                self.cutter = self.layout.forward
        return self.cutter(call)


def split_where_unnoticed(tower: Tower) -> None:
    patched = overrides.state_of(tower.module)
    if patched is not None and patched.splitter is None:
        patched.splitter = AutoSplit(tower.family.layout, patched.notices)
