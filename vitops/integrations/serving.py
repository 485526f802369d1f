"""`patch`, `compile` and `unpatch`: a family's tower takes step 3, and every other encoder step 2."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from vitops.integrations import linear_layers, overrides, torchao_layers
from vitops.integrations.attention import mode
from vitops.integrations.blocks import block as compiled_block
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.blocks.stacks import Stack, find_stacks
from vitops.integrations.inductor.quick_start import are_few_kinds
from vitops.integrations.notices import Notices
from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.patch import patching
from vitops.integrations.transformers.sam import forward as sam_forward
from vitops.integrations.transformers.sam import patching as sam
from vitops.integrations.transformers.split.unasked import split_where_unnoticed


def serve(model: nn.Module, options: dict[str, Any] | None = None) -> None:
    """Patch the model, and compile it too if it is given `torch.compile`'s options."""
    if options is not None:
        Compiler(options)  # A bad option fails here, before any change.
    packed = _packed_parts(model)
    stacks, has_towers = find_stacks(model, outside=packed), bool(packed)
    encoders = [stack for stack in stacks if not stack.is_decoder]
    if not encoders and not has_towers:
        raise ValueError(why_nothing_is_served(model, stacks))
    parts = [*packed, *(block for stack in encoders for block in stack.blocks.values())]
    new_compiler = partial(Compiler, has_few_kinds=options is not None and are_few_kinds(parts))
    if has_towers:
        patching.serve_towers(model, None if options is None else partial(new_compiler, options))
        split_where_unnoticed(model)
    sam.patch(encoders)
    for module in [each for stack in encoders for each in stack.sdpa_callers]:
        if overrides.state_of(module) is None and not overrides.has_foreign_forward(module):
            overrides.override(module, mode.forward, mode.SWAPPED)
    linear_layers.speed_up(parts)
    torchao_layers.speed_up(model, decoders=[each.container for each in stacks if each.is_decoder])
    if options is not None:
        # A program that compiles a tower with `fullgraph=True` must not start to fail for a stack beside it.
        _compile(encoders, partial(new_compiler, options | {"fullgraph": False} if has_towers else options))


def other_stacks(model: nn.Module) -> list[Stack]:
    """The stacks of encoders and decoders that are no part of a packed tower."""
    return find_stacks(model, outside=_packed_parts(model))


def why_nothing_is_served(model: nn.Module, decoders: list[Stack]) -> str:
    name = type(model).__name__
    if not decoders:
        return f"{name} holds no block that attends"
    cause = f'{name} holds only a decoder, which is left alone: torch.compile(model, backend="vitops") serves it'
    return f"{cause}, as does vitops.patch(model, attention_only=True)" if selecting.attention_modules(model) else cause


def select_attention(model: nn.Module) -> None:
    modules = selecting.attention_modules(model)
    if not modules:
        raise ValueError(f"no module of {type(model).__name__} uses transformers' attention interface")
    selecting.select_the_rest(modules, Notices())


def restore(model: nn.Module) -> None:
    for module in model.modules():
        overrides.restore(module)
        selecting.restore(module)


def _packed_parts(model: nn.Module) -> set[nn.Module]:
    return {tower.module for tower in find_towers(model)} | set(patching.packed_attention_with_no_row(model))


def _compile(encoders: list[Stack], new_compiler: Callable[..., Compiler]) -> None:
    blocks = {block: block in stack.sdpa_callers for stack in encoders for block in stack.blocks.values()}
    compilers, notices = {kind: new_compiler(is_sparing=True) for kind in set(map(type, blocks))}, Notices()
    for block, calls_sdpa in blocks.items():
        obstacle = sam_forward.obstacle_in if sam.candidates(block) else None
        state = compiled_block.CompiledBlock(compilers[type(block)], notices, calls_sdpa, own_obstacle=obstacle)
        compiled_block.install(block, state)
