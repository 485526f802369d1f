"""What a patched tower asks about itself at the start of a pass."""

from typing import Any

import torch
from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops._internals.private import MissingNameError
from vitops.integrations.transformers import inspection, overrides


class Watch:
    """Dynamo runs these methods as it traces, and takes their answers for constants, as it does a module's hooks."""

    def __init__(self, tower: nn.Module, blocks: str, attention: str, route: tuple[str, ...]) -> None:
        """`route` names the modules, outside the blocks, that make or carry what attention is given."""
        self._tower, self._blocks, self._attention, self._route = tower, blocks, attention, route
        self.is_in_traced_pass = False

    @torch.compiler.assume_constant_result
    def is_route_unobserved(self) -> bool:
        """Whether only library code stands between the tower's `forward` and our attention."""
        try:
            if torch_internals.has_global_hooks():
                return False
            for module in map(self._tower.get_submodule, self._route):
                if not inspection.is_unobserved(module) or not inspection.has_stock_methods(module):
                    return False
            return all(map(self._is_block_unobserved, self._tower.get_submodule(self._blocks).children()))
        except (AttributeError, MissingNameError):  # a module has been taken out, or hooks cannot be seen
            return False

    @torch.compiler.assume_constant_result
    def is_all_unobserved(self) -> bool:
        _, *inside = self._tower.modules()
        return self.is_route_unobserved() and all(map(inspection.is_unobserved, inside))

    @torch.compiler.assume_constant_result
    def install_output_hooks(self) -> None:
        """transformers installs them at first use, under a lock that cannot be traced."""
        internals.install_output_hooks.or_else(id)(self._tower)

    def _is_block_unobserved(self, wrapper: nn.Module) -> bool:
        block = torch_internals.inside_checkpoint_wrapper(wrapper)
        attention: Any = getattr(block, self._attention)
        modules = (block, attention) if block is wrapper else (wrapper, block, attention)
        return overrides.state_of(attention) is not None and all(map(inspection.is_unobserved, modules))
