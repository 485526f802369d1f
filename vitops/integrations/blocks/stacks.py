"""Finds the stacks of a model, and tells an encoder's from a decoder's, without running it."""

import inspect
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from enum import Flag, auto

import torch
from torch import nn

from vitops._internals.torch import inside_checkpoint_wrapper
from vitops.integrations.source import names_reached

_SDPA = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
_KERNELS = re.compile(r"flash_attn_\w*func|(varlen|rotary|grid_bias|segment|masked)_attention")
_SOFTMAX = {"softmax", "Softmax", "multi_head_attention_forward"}
_QUERIES = {"q", "query", "queries", "query_states", "query_layer", "attn", "attention_scores"}
_CACHES = {"cache", "kv_cache", "layer_past", "past_key_value", "past_key_values", "use_cache"}
_SIGNS_OF_A_DECODER = ("is_causal", "causal", "is_decoder")


class _Attends(Flag):
    NOT = 0
    BY_HAND = auto()
    BY_SDPA = auto()
    BY_A_KERNEL = auto()


@dataclass(frozen=True)
class Stack:
    container: nn.Module
    blocks: dict[int, nn.Module]  # the children that attend, by their position
    sdpa_callers: frozenset[nn.Module]  # the modules in the blocks whose own code calls SDPA
    kernel_callers: frozenset[nn.Module]  # those that call flash-attn's functions or our ops

    @property
    def is_decoder(self) -> bool:
        return any(map(_is_decoder, self.blocks.values()))

    @property
    def repeats(self) -> bool:
        """False for a list of a block's own parts, such as an attention layer and then an MLP."""
        is_all_blocks = len(self.blocks) == len(list(self.container.children()))
        return is_all_blocks or max(Counter(map(type, self.blocks.values())).values()) > 1


def find_stacks(model: nn.Module, outside: Collection[nn.Module] = ()) -> list[Stack]:
    """The innermost containers of blocks that attend. A model with no container is a stack of one block.

    Nothing is looked for inside the modules in `outside`, and no block holds one of them.
    """
    by_kind: dict[tuple[object, ...], _Attends] = {}
    attends = {}
    for module in model.modules():
        functions = {name: each for name, each in vars(module).items() if callable(each) and name != "forward"}
        kind = type(module), *[getattr(each, "func", type(each) is type or id(each)) for each in functions.values()]
        if kind not in by_kind:
            by_kind[kind] = _how_it_attends(type(module), functions)
        attends[module] = by_kind[kind]

    def stack_of(container: nn.Module, children: list[nn.Module]) -> list[Stack]:
        blocks = {
            index: block
            for index, block in enumerate(map(inside_checkpoint_wrapper, children))
            if not isinstance(block, torch.jit.ScriptModule)
            and type(block).forward is not nn.Module.forward
            and any(attends[each] for each in block.modules())
            and not any(each in outside for each in block.modules())
        }
        inside = [each for block in blocks.values() for each in block.modules()]
        callers = (
            frozenset(x for x in inside if way in attends[x]) for way in (_Attends.BY_SDPA, _Attends.BY_A_KERNEL)
        )
        return [Stack(container, blocks, *callers)] if blocks else []

    def search(module: nn.Module) -> list[Stack]:
        inner = [stack for child in module.children() if child not in outside for stack in search(child)]
        if any(each.repeats for each in inner) or not isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            return inner
        return stack_of(module, list(module.children())) or inner

    found = [] if model in outside else search(model) or stack_of(model, [model])
    return list({each.container: each for each in found}.values())


def _how_it_attends(kind: type, functions: dict[str, object]) -> _Attends:
    names = names_reached(kind, functions)
    ways = _Attends.BY_SDPA if names & _SDPA else _Attends.NOT
    if any(map(_KERNELS.fullmatch, names)):
        ways |= _Attends.BY_A_KERNEL
    return ways | _Attends.BY_HAND if names & _SOFTMAX and names & _QUERIES else ways


def _is_decoder(block: nn.Module) -> bool:
    owners = [each for module in block.modules() for each in (module, vars(module).get("config"))]
    signs = [inspect.getattr_static(owner, name, None) for owner in owners for name in _SIGNS_OF_A_DECODER]
    if "Decoder" in type(block).__name__ or any(each is True for each in signs):
        return True
    says_encoder = "Encoder" in type(block).__name__ or any(each is False for each in signs)
    return not says_encoder and not _CACHES.isdisjoint(inspect.signature(type(block).forward).parameters)
