"""What a patched tower asks about itself at the start of a pass. No answer is kept for the next one."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops.integrations import overrides
from vitops.integrations.arguments import Arguments
from vitops.integrations.notices import Notices
from vitops.integrations.rewrites import Rewrite
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.graphs import Graphs
from vitops.integrations.transformers.implementations import RUNS_AS_STOCK, implementation_of, why_foreign
from vitops.integrations.transformers.parts.attention import Attention
from vitops.integrations.watching import FUNCTION_MODES, HOOKS, OFFLOADING, USER_CODE, why_watched
from vitops.kernels.known_offsets import home_of_offsets


class Watch:
    """Dynamo runs the marked methods as it traces, and takes their answers for constants, as it does hooks."""

    interface: Rewrite  # for transformers' attention functions
    stood_in_for: dict[str, Rewrite]  # by path: the tower, and each module whose work a layout does for it
    on_the_route: dict[str, Rewrite]  # by path: the modules outside the blocks that make or carry attention's arguments

    def __init__(self, tower: nn.Module, blocks: str, attention: Attention, notices: Notices) -> None:
        self._tower, self._blocks, self._attention, self.notices = tower, blocks, attention, notices
        self.is_in_traced_pass = False
        self.has_compiled_blocks = False
        self.graphs: Graphs | None = None

    def gives_way(self) -> bool:
        """Whether the tower must do its own bookkeeping in this pass."""
        if cause := self.why_not_rewritten():
            self.notices.give(RUNS_AS_STOCK, cause)
        return bool(cause) or self.notices.must_store_stock()

    def why_not_rewritten(self) -> str | None:
        for rewrite in (self.interface, *self.stood_in_for.values()):
            if cause := rewrite.why_replaced():
                return cause
        return why_watched(FUNCTION_MODES) or self._why_changed()

    @torch.compiler.assume_constant_result
    def _why_changed(self) -> str | None:
        for path, rewrite in self.stood_in_for.items():
            with suppress(AttributeError):  # The module has been taken out.
                if cause := rewrite.why_changed(self._tower.get_submodule(path)):
                    return cause
        return None

    @torch.compiler.assume_constant_result
    def is_route_unobserved(self) -> bool:
        """Whether only library code stands between the tower's `forward` and our attention."""
        try:
            outside = {self._tower.get_submodule(path): rewrite for path, rewrite in self.on_the_route.items()}
        except AttributeError:  # A module has been taken out.
            return False
        attending: list[Any] = []
        route = list(outside)
        for wrapper in self._layers():
            block = torch_internals.inside_checkpoint_wrapper(wrapper)
            attention = getattr(block, self._attention.name, None)
            attending += [] if attention is None else [attention]
            route += wrapper.modules() if attention is None else {wrapper, block, attention}
        if not all(map(overrides.state_of, attending)) or why_watched(HOOKS | USER_CODE, route):
            return False
        if any(rewrite.why_changed(each) or rewrite.why_replaced() for each, rewrite in outside.items()):
            return False
        return not any(why_foreign(implementation_of(each.config)) for each in attending[:1])

    @torch.compiler.assume_constant_result
    def is_all_unobserved(self, path: str = "") -> bool:
        """Whether, besides that, no module under `path` has hooks, is offloaded, or mixes tokens outside attention."""
        if not self.is_route_unobserved():
            return False
        inside = torch_internals.modules_inside(self._tower.get_submodule(path))
        is_watched = why_watched(HOOKS | USER_CODE | OFFLOADING, inside)
        return not is_watched and all(map(inspection.treats_tokens_alike, inside))

    def may_skip_padding(self, keywords: Arguments) -> bool:
        return not self.gives_way() and self.is_all_unobserved(self._blocks) and self.is_attention_plain(keywords)

    def is_attention_plain(self, keywords: Arguments) -> bool:
        """Whether every block of an unobserved route will attend within segments, and do no more."""
        is_plain = not any(self._attention.why_not_plain(each, keywords) for each in self._attention_modules())
        return is_plain and keywords.get("cu_seq_lens_q") is None

    @torch.compiler.assume_constant_result
    def install_output_hooks(self) -> None:
        """transformers installs them at first use, under a lock that cannot be traced."""
        internals.install_output_hooks.or_else(id)(self._tower)

    def device_for_offsets(self, device: torch.device) -> torch.device:
        """A device hook would move offsets that are on the host in each block, and wait."""
        home = home_of_offsets(device)
        has_hooks = home != device and any(internals.BENEATH_DEVICE_HOOK in each.__dict__ for each in self._layers())
        return device if has_hooks else home

    def graphs_for(self, x: torch.Tensor) -> Graphs | None:
        """The tower's CUDA graphs, unless a replay on `x` would skip something that is wanted."""
        return self.graphs if self.graphs and self.graphs.are_usable(self._tower, x, self.is_all_unobserved) else None

    def _layers(self) -> list[nn.Module]:
        return list(self._tower.get_submodule(self._blocks).children())

    def _attention_modules(self) -> list[Any]:
        blocks = map(torch_internals.inside_checkpoint_wrapper, self._layers())
        return [each for block in blocks if (each := getattr(block, self._attention.name, None)) is not None]
