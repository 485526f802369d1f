"""What a patched tower asks about itself at the start of a pass."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops._internals.private import MissingNameError
from vitops.integrations.transformers import inspection, overrides
from vitops.integrations.transformers.arguments import Arguments
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.parts.attention import why_kernel_differs
from vitops.integrations.transformers.snapshot import Snapshot


@dataclass
class Findings:
    """All that holds for as long as the tower stays as it is."""

    snapshot: Snapshot
    is_route_unobserved: bool
    do_blocks_treat_tokens_alike: bool  # and are unobserved
    is_all_unobserved: bool  # so nothing can change during a pass
    kept: dict[Hashable, Any] = field(default_factory=dict)  # for other parts to fill


class Latest:
    """The findings of a tower's last pass. A copy has none, so a copy of a block does not drag the tower along."""

    findings: Findings | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Latest, ()


class Watch:
    """Dynamo runs these methods as it traces, and takes their answers for constants, as it does a module's hooks."""

    def __init__(self, tower: nn.Module, blocks: str, attention: str, route: tuple[str, ...]) -> None:
        """`route` names the modules, outside the blocks, that make or carry what attention is given."""
        self._tower, self._blocks, self._attention, self._route = tower, blocks, attention, route
        self.is_in_traced_pass = False
        self.has_compiled_blocks = False
        self.graph_notices: Notices | None = None  # the tower's, if it is to use CUDA graphs
        self.latest = Latest()

    @torch.compiler.assume_constant_result
    def is_route_unobserved(self) -> bool:
        """Whether only library code stands between the tower's `forward` and our attention."""
        return (findings := self.look()) is not None and findings.is_route_unobserved

    @torch.compiler.assume_constant_result
    def is_all_unobserved(self) -> bool:
        return (findings := self.look()) is not None and findings.is_all_unobserved

    def do_blocks_treat_tokens_alike(self) -> bool:
        return (findings := self.look()) is not None and findings.do_blocks_treat_tokens_alike

    def serves(self, keywords: Arguments) -> bool:
        """Whether no block of an unobserved route will run stock's attention, which would ignore our offsets."""
        modules = [getattr(torch_internals.inside_checkpoint_wrapper(each), self._attention) for each in self._layers()]
        if why_kernel_differs(keywords, "cu_seq_lens_q") or any(each.is_causal for each in modules):
            return False
        return not any(overrides.state_of(each).why_always_stock(each, is_observed=False) for each in modules)

    @torch.compiler.assume_constant_result
    def has_stock_methods(self, path: str) -> bool:
        return inspection.has_stock_methods(self._tower.get_submodule(path))

    @torch.compiler.assume_constant_result
    def install_output_hooks(self) -> None:
        """transformers installs them at first use, under a lock that cannot be traced."""
        internals.install_output_hooks.or_else(id)(self._tower)

    def weights(self) -> list[torch.Tensor]:
        return [*self._tower.parameters(), *self._tower.buffers()]

    def look(self) -> Findings | None:
        """None where any module may be observed."""
        findings = self.latest.findings
        try:
            if torch_internals.has_global_hooks():
                findings = None
            elif findings is None or not findings.snapshot.is_current():
                snapshot, is_route_unobserved = Snapshot(self._tower), self._is_route_unobserved()
                are_blocks_plain = is_route_unobserved and _is_all_plain(self._tower.get_submodule(self._blocks))
                is_all_plain = are_blocks_plain and _is_all_plain(self._tower)
                findings = Findings(snapshot, is_route_unobserved, are_blocks_plain, is_all_plain)
        except (AttributeError, MissingNameError):  # a module has been taken out, or hooks cannot be seen
            findings = None
        self.latest.findings = findings
        return findings

    def _is_route_unobserved(self) -> bool:
        for module in map(self._tower.get_submodule, self._route):
            if not inspection.is_unobserved(module) or not inspection.has_stock_methods(module):
                return False
        return all(map(self._is_block_unobserved, self._layers()))

    def _layers(self) -> Iterator[nn.Module]:
        return self._tower.get_submodule(self._blocks).children()

    def _is_block_unobserved(self, wrapper: nn.Module) -> bool:
        block = torch_internals.inside_checkpoint_wrapper(wrapper)
        attention: Any = getattr(block, self._attention, None)
        if attention is None:
            return all(map(inspection.is_unobserved, wrapper.modules()))
        modules = (block, attention) if block is wrapper else (wrapper, block, attention)
        return overrides.state_of(attention) is not None and all(map(inspection.is_unobserved, modules))


def _is_all_plain(module: nn.Module) -> bool:
    inside = torch_internals.modules_inside(module)
    return all(inspection.is_unobserved(each) and inspection.treats_tokens_alike(each) for each in inside)
