"""Patch and compile the towers of a model. One that is not as its row expects, or has no row, gets our attention."""

from collections.abc import Callable

from torch import nn

from vitops.integrations.arguments import positional_names
from vitops.integrations.blocks import block as compiled_block
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.notices import Notices, first_line
from vitops.integrations.transformers.blocks import FamilyBlock
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.graphs import Graphs
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.interface.habits import habits_of
from vitops.integrations.transformers.patch.forward import PatchedTower
from vitops.integrations.transformers.patch.plan import Plan, foreign_parts, proved_plan
from vitops.kernels.flash import flash_attn

GETS_ATTENTION_ONLY = "a tower gets our attention alone, and runs uncompiled"


def serve_towers(model: nn.Module, new_compiler: Callable[[], Compiler] | None) -> None:
    """Compile them too, if `new_compiler` is given."""
    flash_attn.look_again()  # Loading the model may have loaded a kernel.
    for tower, plan in [(tower, plan_for(tower)) for tower in find_towers(model)]:
        if isinstance(plan, str):
            _degrade(selecting.attention_modules(tower.module), plan)
            continue
        patched = patch_tower(tower, plan)
        if new_compiler:
            _compile(tower, patched, new_compiler())
    if modules := packed_attention_with_no_row(model):
        _degrade(modules, f"vitops has no row for the packed attention {type(modules[0]).__name__}")


def patch_tower(tower: Tower, plan: Plan) -> PatchedTower:
    patched = plan.apply(tower)
    patched.notices.is_quiet = False  # `enable` may have come first, and whoever calls us now wants to be told.
    for cause, effect in foreign_parts(tower).items():
        patched.notices.give(effect, cause)
    return patched


def packed_attention_with_no_row(model: nn.Module) -> list[nn.Module]:
    known = {each for tower in find_towers(model) for each in tower.module.modules()}
    return [each for each in selecting.attention_modules(model) if each not in known and habits_of(each).is_packed]


def plan_for(tower: Tower) -> Plan | str:
    """How to patch the tower, or why its row does not fit it."""
    import transformers

    try:
        return proved_plan(tower)
    except Exception as error:
        name, version = tower.stock_class.__name__, transformers.__version__
        return f"{name} in transformers {version} is not what vitops expects ({first_line(error)})"


def _degrade(modules: list[nn.Module], cause: str) -> None:
    notices = next((each.notices for each in map(selecting.selection_of, modules) if each), Notices())
    notices.give(GETS_ATTENTION_ONLY, cause)
    selecting.select_the_rest(modules, notices)


def _compile(tower: Tower, patched: PatchedTower, compiler: Compiler) -> None:
    patched.watch.has_compiled_blocks = True
    patched.watch.graphs = Graphs(patched.notices) if compiler.wants_cuda_graphs else None
    for block in tower.attention_blocks():
        names = positional_names(type(block).forward)
        compiled_block.install(
            block, FamilyBlock(compiler, patched.notices, attention=tower.family.attention, names=names)
        )
