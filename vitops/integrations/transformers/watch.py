"""What a patched tower asks about itself at the start of a pass. No answer is kept for the next one."""

from typing import Any

import torch
from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops._internals.private import MissingNameError
from vitops.integrations import overrides
from vitops.integrations.arguments import Arguments
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.graphs import Graphs
from vitops.integrations.transformers.implementations import implementation_of, why_foreign
from vitops.integrations.transformers.parts.attention import Attention
from vitops.kernels.known_offsets import home_of_offsets


class Watch:
    """Dynamo runs these methods as it traces, and takes their answers for constants, as it does a module's hooks."""

    def __init__(self, tower: nn.Module, blocks: str, attention: Attention, route: tuple[str, ...]) -> None:
        """`route` names the modules, outside the blocks, that make or carry what attention is given."""
        self._tower, self._blocks, self._attention, self._route = tower, blocks, attention, route
        self.is_in_traced_pass = False
        self.has_compiled_blocks = False
        self.graphs: Graphs | None = None

    @torch.compiler.assume_constant_result
    def is_route_unobserved(self) -> bool:
        """Whether only library code stands between the tower's `forward` and our attention."""
        try:
            outside, attending = [self._tower.get_submodule(path) for path in self._route], []
            inside: list[nn.Module] = []
            for wrapper in self._layers():
                block = torch_internals.inside_checkpoint_wrapper(wrapper)
                attention = getattr(block, self._attention.name, None)
                attending += [] if attention is None else [attention]
                inside += wrapper.modules() if attention is None else {wrapper, block, attention}
            if torch_internals.has_global_hooks() or not all(map(overrides.state_of, attending)):
                return False
            is_plain = inspection.are_unobserved(*outside, *inside) and all(map(inspection.has_stock_methods, outside))
            return is_plain and not any(why_foreign(implementation_of(each.config)) for each in attending[:1])
        except (AttributeError, MissingNameError):  # A module has been taken out, or hooks cannot be seen.
            return False

    @torch.compiler.assume_constant_result
    def is_all_unobserved(self, path: str = "") -> bool:
        """Whether, besides that, no module under `path` has hooks, is offloaded, or mixes tokens outside attention."""
        if not self.is_route_unobserved():
            return False
        inside = torch_internals.modules_inside(self._tower.get_submodule(path))
        if internals.are_any_offloaded(inside):  # Their weights are there only while their own `forward` runs.
            return False
        return inspection.are_unobserved(*inside) and all(map(inspection.treats_tokens_alike, inside))

    def may_skip_padding(self, keywords: Arguments) -> bool:
        return self.is_all_unobserved(self._blocks) and self.is_attention_plain(keywords)

    def is_attention_plain(self, keywords: Arguments) -> bool:
        """Whether every block of an unobserved route will attend within segments, and do no more."""
        is_plain = not any(self._attention.why_not_plain(each, keywords) for each in self._attention_modules())
        return is_plain and keywords.get("cu_seq_lens_q") is None

    @torch.compiler.assume_constant_result
    def has_stock_methods(self, path: str) -> bool:
        return inspection.has_stock_methods(self._tower.get_submodule(path))

    @torch.compiler.assume_constant_result
    def install_output_hooks(self) -> None:
        """transformers installs them at first use, under a lock that cannot be traced."""
        internals.install_output_hooks.or_else(id)(self._tower)

    def device_for_offsets(self, device: torch.device) -> torch.device:
        """A device hook would move offsets that are on the host in each block, and wait."""
        home = home_of_offsets(device)
        return device if home != device and any(map(inspection.has_device_hook, self._layers())) else home

    def graphs_for(self, x: torch.Tensor) -> Graphs | None:
        """The tower's CUDA graphs, unless a replay on `x` would skip something that is wanted."""
        return self.graphs if self.graphs and self.graphs.are_usable(self._tower, x, self.is_all_unobserved) else None

    def _layers(self) -> list[nn.Module]:
        return list(self._tower.get_submodule(self._blocks).children())

    def _attention_modules(self) -> list[Any]:
        blocks = map(torch_internals.inside_checkpoint_wrapper, self._layers())
        return [each for block in blocks if (each := getattr(block, self._attention.name, None)) is not None]
