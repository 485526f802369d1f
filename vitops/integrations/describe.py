"""`describe`: what vitops has done to a model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from vitops.integrations import linear_layers, overrides, serving
from vitops.integrations.blocks.block import RUNS_UNCOMPILED, CompiledBlock, obstacle_in
from vitops.integrations.blocks.stacks import Stack
from vitops.integrations.int8 import quantizing
from vitops.integrations.int8.candidates import find_encoders
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.implementations import OUR_NAME, implementation_of
from vitops.integrations.transformers.interface.selecting import attention_modules, selection_of
from vitops.integrations.transformers.parts.attention import Patched
from vitops.integrations.transformers.patch.patching import packed_attention_with_no_row
from vitops.integrations.transformers.sam import patching as sam

_BY_NAME = "attention served by name"


def account_of(model: nn.Module) -> str:
    paths = {module: path or "the model" for path, module in model.named_modules()}
    sections: dict[nn.Module, list[str]] = {}
    for tower in find_towers(model):
        heading = f"{type(tower.module).__name__}, of the family {tower.family.name}"
        sections[tower.module] = [f"{paths[tower.module]}: {heading}", *_tower_lines(tower)]
    if unknown := packed_attention_with_no_row(model):
        heading = f"{paths[unknown[0]]} and its like: packed attention of no family"
        sections[unknown[0]] = [heading, *_warnings(unknown, [])]
    stacks = serving.other_stacks(model)
    for stack in (each for each in stacks if not each.is_decoder):
        kinds = ", ".join(dict.fromkeys(type(each).__name__ for each in stack.blocks.values()))
        sections[stack.container] = [f"{paths[stack.container]}: a stack of {kinds}", *_stack_lines(stack)]
    for encoder in find_encoders(model):
        if body := list(quantizing.account_of(encoder)):
            sections.setdefault(encoder.module, [f"{paths[encoder.module]}: a stack"]).extend(body)
    lines = [line for heading, *body in sections.values() for line in (heading, *(f"  {each}" for each in body))]
    selected = sum(bool(selection_of(each)) and not isinstance(overrides.state_of(each), Patched) for each in paths)
    ending = [f"attention_only: {selected} modules use the attention of vitops"] if selected else []
    if named := _served_by_name(model):
        ending.append(f'attn_implementation="{OUR_NAME}": {len(named)} modules use the attention of vitops')
    elif not lines:
        lines = [serving.why_nothing_is_served(model, stacks)]
    return "\n".join(lines + ending)


def _served_by_name(model: nn.Module) -> list[nn.Module]:
    """The attention modules that reach us through their config alone."""
    unselected = [each for each in attention_modules(model) if not selection_of(each)]
    return [each for each in unselected if implementation_of(each.config) == OUR_NAME]


def _tower_lines(tower: Tower) -> Iterator[str]:
    modules = [(path, each) for path, each in tower.module.named_modules() if not isinstance(each, nn.Linear)]
    patched = [path for path, module in modules if overrides.state_of(module) is not None]
    if not patched:
        yield f"not patched; {_BY_NAME}" if _served_by_name(tower.module) else "not patched"
        yield from _warnings(tower.module.modules(), [])
        return
    outside_blocks = [path or "forward" for path in patched if not path.startswith(f"{tower.family.blocks}.")]
    yield f"patched: {', '.join(outside_blocks) or 'nothing outside the blocks'}"
    if not inspection.has_stock_forward(tower.module):
        yield "its forward is not transformers' own, and runs as it is"
    yield from _linear_lines(tower.module)
    attending = tower.attention_blocks()
    lines = _block_lines(
        (index, block, _family_attention(tower, block) if block in attending else "no attention")
        for index, block in enumerate(tower.blocks())
    )
    yield from lines
    if (state := overrides.state_of(tower.module)) and state.watch.graphs:
        yield f"CUDA graphs: {len(state.watch.graphs.recorded)} recorded"
    if state and state.splitter and state.splitter.is_asked:
        yield f"split: {state.splitter}"
    yield from _warnings(tower.module.modules(), lines)


def _stack_lines(stack: Stack) -> Iterator[str]:
    yield from _linear_lines(stack.container)
    lines = _block_lines((index, block, _general_attention(stack, block)) for index, block in stack.blocks.items())
    yield from lines
    yield from _warnings(stack.container.modules(), lines)


def _linear_lines(encoder: nn.Module) -> Iterator[str]:
    if count := linear_layers.count_sped_up(encoder):
        yield f"linear layers: {count} take a faster product for large inputs on this processor"


def _block_lines(blocks: Iterable[tuple[int, nn.Module, str]]) -> list[str]:
    by_status = defaultdict(list)
    for index, block, attention in blocks:
        by_status[f"{attention}; {_compile_status(block)}"].append(index)
    return [f"block{'s' * (len(each) > 1)} {_ranges(each)}: {status}" for status, each in by_status.items()]


def _warnings(modules: Iterable[nn.Module], said: list[str]) -> Iterator[str]:
    holders: list[Any] = [each for module in modules for each in (overrides.state_of(module), selection_of(module))]
    given = {
        cause: effect for each in holders if hasattr(each, "notices") for cause, effect in each.notices.given.items()
    }
    for cause, effect in given.items():
        if effect != RUNS_UNCOMPILED or not any(cause in line for line in said):
            yield f"warned: {effect}, because {cause}"


def _family_attention(tower: Tower, block: nn.Module) -> str:
    module = getattr(block, tower.family.attention.name, block)
    if any(isinstance(overrides.state_of(each), Patched) for each in module.modules()):
        return "attention patched"
    if inspection.has_stock_forward(module) and type(module).__name__.endswith("Attention"):
        return "attention not patched"
    return f"attention left as it is, because {type(module).__name__}.forward is not transformers' own"


def _general_attention(stack: Stack, block: nn.Module) -> str:
    if status := sam.status(block):
        return status
    callers = [each for each in block.modules() if each in stack.sdpa_callers]
    if not callers:
        return "attention left as it is, because it shows no call of SDPA"
    for module in callers:
        name = implementation_of(module.config) if attention_modules(module) == [module] else "sdpa"
        if name not in ("sdpa", OUR_NAME) and not selection_of(module):
            return f"attention left as it is, because attn_implementation={name!r} shows no call of SDPA"
        if overrides.has_foreign_forward(module):
            return f"attention left as it is, because {type(module).__name__}.forward is replaced on the instance"
    if all(map(overrides.state_of, callers)):
        return "attention patched"
    return _BY_NAME if _served_by_name(block) else "attention not patched"


def _compile_status(block: nn.Module) -> str:
    state = overrides.state_of(block)
    if not isinstance(state, CompiledBlock):
        return "not compiled"
    if cause := obstacle_in(block):
        return f"runs uncompiled, because {cause}"
    return f"last ran uncompiled, because {state.why_uncompiled}" if state.why_uncompiled else "compiled"


def _ranges(indices: list[int]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
