"""`patch`, `compile` and `unpatch`: a family's tower takes step 3, every other encoder step 2, and a decoder step 1."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn

from vitops.integrations import linear_layers, overrides, torchao_layers
from vitops.integrations.attention import mode
from vitops.integrations.blocks import block as blocks
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.blocks.packed import Packed, Traces
from vitops.integrations.blocks.stacks import Stack
from vitops.integrations.decoders import output_heads, possible_decoders
from vitops.integrations.encoders import stacks_beside
from vitops.integrations.inductor.quick_start import are_few_kinds
from vitops.integrations.notices import NoNotices, Notices
from vitops.integrations.records import PATCHED, Record, open_account, set_quiet
from vitops.integrations.rewrites import replaced
from vitops.integrations.source import is_library_code
from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.implementations import OUR_NAME, implementation_of
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.patch import patching
from vitops.integrations.transformers.sam import patching as sam
from vitops.integrations.transformers.split.auto_split import split_where_unnoticed

NO_REWRITE = "a tower runs its own rotary, and does not export"
_LEFT = "attention left as it is, because"


class NothingToServeError(ValueError):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(f"{type(model).__name__} holds no block that attends")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def serve(model: nn.Module, options: dict[str, Any] | None = None) -> None:
    """Patch the model, and compile it too if it is given `torch.compile`'s options."""
    if options is not None:
        Compiler(options)  # A bad option fails here, before any change.
    plans = {tower: patching.plan_for(tower) for tower in find_towers(model)}
    # A tower that was proven before stays patched, and its rewrites give way by themselves.
    towers = [each for each, plan in plans.items() if not isinstance(plan, str) or overrides.kept(each.module, Record)]
    found = stacks_beside(towers, model)
    stacks = [each for each in found if not each.is_decoder]
    if not found and not towers:
        raise NothingToServeError(model)
    parts = [*(each.module for each in towers), *(block for stack in stacks for block in stack.blocks.values())]
    new_compiler = partial(Compiler, has_few_kinds=options is not None and are_few_kinds(parts))
    for tower in towers:
        if not isinstance(plan := plans[tower], str):
            patching.patch_tower(tower, plan)
        if options is not None:
            patching.compile_tower(tower, new_compiler(options))
        split_where_unnoticed(tower)

    # A program that compiles a tower with `fullgraph=True` must not start to fail for a stack beside it.
    lenient = options | {"fullgraph": False} if options and towers else options
    compiler_for = cache(lambda kind: None if lenient is None else new_compiler(lenient, limits_graphs=True))
    for stack in stacks:
        record = _serve_stack(stack, compiler_for)
        for tower, plan in plans.items():
            if isinstance(plan, str) and stack.container in tower.module.modules():
                record.notices.give(NO_REWRITE, plan)
    _serve_steps(model, found)
    torchao_layers.speed_up(model, decoders=[each.container for each in found if each.is_decoder])
    set_quiet(model, False)


def _serve_stack(stack: Stack, compiler_for: Callable[[type], Compiler | None]) -> Record:
    overrides.keep(stack.container, record := overrides.kept(stack.container, Record) or Record())
    record.accounts, record.linear_layers, record.notices.is_quiet = {}, 0, False
    traces: dict[type, Traces] = defaultdict(Traces)
    statuses = sam.patch(stack, record.notices)
    for index, block in stack.blocks.items():
        attending = [each for each in block.modules() if each in stack.sdpa_callers]
        record.accounts[index] = account = open_account(block, attending + sam.candidates(block))
        takes_offsets = selecting.select_packed(block, record.notices)
        callers = [] if takes_offsets else attending
        _swap_sdpa_in(callers)
        account.attention = PATCHED if takes_offsets else statuses.get(block) or _status(stack, block, callers)
        record.linear_layers += linear_layers.speed_up(block)
        compiler = compiler_for(type(block)) or getattr(overrides.state_of(block), "compiler", None)
        packed = Packed(traces[type(block)]) if callers and block not in statuses else None
        if compiler or packed:
            blocks.install(block, blocks.Block(account, record.notices, compiler, packed, block in callers))
    return record


def _swap_sdpa_in(callers: list[nn.Module]) -> None:
    for module in callers:
        if overrides.state_of(module) is None and not overrides.has_foreign_forward(module):
            overrides.override(module, mode.forward, mode.SWAPPED)


def _serve_steps(model: nn.Module, stacks: list[Stack]) -> None:
    """Whatever may generate gets our products for a few tokens, and so does its output head."""
    found = [each for each in possible_decoders(stacks, model) if is_on_a_cpu(each.container)]
    for stack in found:
        if stack.is_decoder:
            _serve_decoder(stack)
        record = overrides.kept(stack.container, Record)
        record.has_steps, record.linear_layers = True, linear_layers.speed_up(stack.container, has_steps=True)
    for head in output_heads(model) if found else ():
        linear_layers.speed_up(head, has_steps=True)


def _serve_decoder(stack: Stack) -> None:
    """transformers' modules are selected, since a function mode would slow each of a step's many small ops."""
    overrides.keep(stack.container, record := Record(NoNotices()))
    overrides.override(stack.container, _move_decoder, None, "_apply")
    for index, block in stack.blocks.items():
        callers = [each for each in block.modules() if each in stack.sdpa_callers]
        record.accounts[index] = open_account(block, callers)
        record.accounts[index].attention = _status(stack, block, callers)
        on_the_interface = [each for each in selecting.attention_modules(block) if is_library_code(type(each).forward)]
        for module in on_the_interface:
            if not (earlier := selecting.selection_of(module)) or earlier.is_a_decoders:
                selecting.select(module, record.notices, is_a_decoders=True)
        _swap_sdpa_in([each for each in callers if each not in on_the_interface])


def _move_decoder(container: nn.Module, _: None, /, *args: Any, **kwargs: Any) -> nn.Module:
    """`to` and its kin come here. On a GPU a decoder gains nothing, and each microsecond of ours would show."""
    type(container)._apply(container, *args, **kwargs)
    for module in () if is_on_a_cpu(container) else container.modules():
        overrides.restore(module)
        if getattr(selecting.selection_of(module), "is_a_decoders", False):
            selecting.restore(module)
    return container


def is_on_a_cpu(part: nn.Module) -> bool:
    """A model on the meta device may yet be loaded onto one."""
    return all(each.is_cpu or each.is_meta for each in part.parameters())


def _status(stack: Stack, block: nn.Module, callers: list[nn.Module]) -> str:
    if not callers:
        is_on_a_kernel = not stack.kernel_callers.isdisjoint(block.modules())
        return (
            "attention already on flash-attn's functions or ours" if is_on_a_kernel else f"{_LEFT} it never calls SDPA"
        )
    for module in callers:
        name = implementation_of(module.config) if selecting.attention_modules(module) == [module] else "sdpa"
        if name not in ("sdpa", OUR_NAME) and getattr(selecting.selection_of(module), "is_a_decoders", True):
            return f'{_LEFT} attn_implementation={name!r} never calls SDPA: load the model with "sdpa"'
        if overrides.has_foreign_forward(module):
            return f"{_LEFT} {replaced(f'{type(module).__name__}.forward')}"
    return PATCHED


def select_attention(model: nn.Module) -> None:
    modules, notices = selecting.attention_modules(model), Notices()
    if not modules:
        raise ValueError(f"no module of {type(model).__name__} uses transformers' attention interface")
    for module in modules:
        selecting.select(module, notices)
