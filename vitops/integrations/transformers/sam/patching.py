"""Finds SAM's attention in the blocks of a stack, and patches each module for which there is a proof."""

from collections.abc import Callable
from functools import cache

from torch import nn

from vitops.integrations import overrides
from vitops.integrations.blocks.stacks import Stack
from vitops.integrations.notices import Notices
from vitops.integrations.records import PATCHED
from vitops.integrations.rewrites import replaced
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.implementations import NO_WEIGHTS, RUNS_AS_STOCK
from vitops.integrations.transformers.sam import forward
from vitops.integrations.transformers.sam.forward import GridBiased
from vitops.integrations.transformers.sam.proof import Proof, prove, settings_of

_PARTS = ("rel_pos_h", "rel_pos_w", "qkv", "proj")

Prover = Callable[..., Proof | str]


def candidates(block: nn.Module) -> list[nn.Module]:
    """The modules that have SAM's parts, and a class of transformers' or a subclass of one."""
    return [
        module
        for module in block.modules()
        if all(getattr(module, name, None) is not None for name in _PARTS)
        and any(base.__module__.startswith("transformers.") for base in type(module).__mro__)
    ]


def patch(stack: Stack, notices: Notices) -> dict[nn.Module, str]:
    """Returns the words of `describe` for the attention of each block that holds SAM's."""
    found = [(block, module) for block in stack.blocks.values() for module in candidates(block)]
    states, prover, statuses = [overrides.state_of(module) for _, module in found], cache(prove), {}
    # A second call keeps the first one's states, and so its graphs.
    shared = {each: each for each in states if isinstance(each, GridBiased)}
    for (block, module), state in zip(found, states, strict=True):
        proof = _proof_for(block, module, prover)
        if isinstance(proof, str):
            if isinstance(state, GridBiased):
                overrides.restore(module)
            notices.give(RUNS_AS_STOCK, proof)
            statuses[block] = f"attention left as it is, because {proof}"
            continue
        statuses[block] = f"{PATCHED}, with its bias as two tables"
        if module is not block or state is None:  # A module that is its own block may have been compiled.
            fresh = GridBiased(proof, notices, module in stack.sdpa_callers)
            overrides.override(module, forward.forward, shared.setdefault(fresh, fresh))
    return statuses


def _proof_for(block: nn.Module, module: nn.Module, prover: Prover) -> Proof | str:
    if overrides.has_foreign_forward(module):
        return replaced(f"{type(module).__name__}.forward")
    proof = prover(type(module), settings_of(module))
    if isinstance(proof, str):
        return proof
    # transformers' own blocks drop the weights that they are handed, and a user's may keep them.
    callers = [each for each in block.modules() if each is not module and module in each.modules()]
    if proof.returns_weights and not (callers and all(map(inspection.has_stock_forward, callers))):
        return NO_WEIGHTS
    return forward.why_outdated(module, proof) or proof
