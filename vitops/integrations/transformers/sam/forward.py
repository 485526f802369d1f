"""The `forward` of a patched attention module: our formula, or stock's code wherever someone could tell them apart."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.arguments import Arguments, bind, is_set
from vitops.integrations.attention.call import IS_AS_FAST, NO_DROPOUT
from vitops.integrations.notices import Notices
from vitops.integrations.records import note_attention
from vitops.integrations.transformers.implementations import NO_WEIGHTS, RUNS_AS_STOCK, are_weights_wanted
from vitops.integrations.transformers.sam import choice, formula
from vitops.integrations.transformers.sam.proof import Proof
from vitops.integrations.watching import as_in_the_forward_pass, is_wrapped


@dataclass(frozen=True)
class GridBiased:
    """What the `forward` below is given. Dynamo pins it by identity, so blocks share a graph only if they share it."""

    proof: Proof
    notices: Notices
    calls_sdpa: bool


def forward(module: Any, state: GridBiased, /, *args: Any, **kwargs: Any) -> Any:
    proof = state.proof
    arguments = bind(proof.names, args, kwargs)
    states = None if arguments is None else arguments.pop(proof.names[0])
    if arguments is None or not isinstance(states, Tensor) or any(name not in proof.names for name in arguments):
        return type(module).forward(module, *args, **kwargs)
    # SDPA's fused kernel for a CPU gives no gradient to a bias.
    stores_scores = not state.calls_sdpa or (states.is_cpu and torch.is_grad_enabled() and states.requires_grad)
    cause = _why_stock(module, proof, arguments) if choice.suits_our_op(states, stores_scores) else True
    cause = as_in_the_forward_pass(module, cause)
    note_attention(module, IS_AS_FAST if cause is True else cause or None)
    if cause:
        if isinstance(cause, str):
            state.notices.give(RUNS_AS_STOCK, cause)
        return type(module).forward(module, *args, **kwargs)
    return formula.attend(module, states, proof.heads, proof.scale), *[None] * (proof.outputs - 1)


def why_outdated(module: Any, proof: Proof) -> str | None:
    for name, value in proof.settings:
        if getattr(module, name, None) != value:
            return f"{type(module).__name__}.{name} has changed since vitops.patch: call that again"
    return proof.rewrite.why_changed(module) or proof.rewrite.why_replaced()


def _why_stock(module: Any, proof: Proof, options: Arguments) -> str | None:
    if cause := why_outdated(module, proof):
        return cause
    if module.training and not proof.holds_in_training:
        return NO_DROPOUT
    for name, value in options.items():
        if is_set(value):
            return NO_WEIGHTS if name == "output_attentions" else f"it was given {name}"
    may_be_seen = proof.returns_weights and (is_wrapped(module) or are_weights_wanted(module, "eager"))
    return NO_WEIGHTS if may_be_seen else None
