"""Patch and compile a family's tower, and keep its record."""

from vitops.integrations import linear_layers, overrides
from vitops.integrations.arguments import positional_names
from vitops.integrations.blocks import block as blocks
from vitops.integrations.blocks.compiler import Compiler
from vitops.integrations.notices import first_line
from vitops.integrations.records import PATCHED, Account, Record, open_account, set_quiet
from vitops.integrations.rewrites import replaced
from vitops.integrations.threads import on_its_own_thread
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.blocks import FamilyBlock
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.graphs import Graphs
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.parts.attention import RUNS_ITS_OWN_CODE, Patched
from vitops.integrations.transformers.patch.forward import PatchedTower
from vitops.integrations.transformers.patch.plan import Plan, proved_plan
from vitops.kernels.flash import flash_attn


def plan_for(tower: Tower) -> Plan | str:
    """How to patch the tower, or why its row does not fit it."""
    import transformers

    flash_attn.look_again()  # Loading the model may have loaded a kernel.
    try:
        return on_its_own_thread(proved_plan, tower)
    except Exception as error:
        name, version = tower.stock_class.__name__, transformers.__version__
        cause = f"{name} in transformers {version} is not what vitops expects ({first_line(error)})"
        return f"{cause}: try another release, and patch before any library that swaps layers"


def patch_tower(tower: Tower, plan: Plan) -> PatchedTower:
    if not overrides.kept(tower.module, Record):
        selecting.restore_all(tower.module)  # Its blocks may have been patched as a stack of their own.
    patched = plan.apply(tower)
    record, attending = overrides.kept(tower.module, Record), tower.attention_blocks()
    record.accounts, record.linear_layers = {}, linear_layers.speed_up(tower.module)
    for index, block in enumerate(tower.blocks()):
        account = open_account(block, filter(selecting.selection_of, block.modules()))
        record.accounts[index], account.attention = account, PATCHED if block in attending else "no attention"
    set_quiet(tower.module, False)
    if not inspection.has_stock_forward(tower.module):
        cause = replaced(f"{type(tower.module).__name__}.forward")
        record.notices.give("the tower may not compile as one graph, or export", cause)
    for block in attending:
        module = getattr(block, tower.family.attention.name, block)
        if not any(isinstance(overrides.state_of(each), Patched) for each in module.modules()):
            cause = replaced(f"{type(module).__name__}.forward")
            overrides.kept(block, Account).attention = f"attention left as it is, because {cause}"
            record.notices.give(RUNS_ITS_OWN_CODE, cause)
    return patched


def compile_tower(tower: Tower, compiler: Compiler) -> None:
    patched = overrides.kept(tower.module, PatchedTower)
    patched.watch.has_compiled_blocks = True
    patched.watch.graphs = Graphs(patched.notices) if compiler.wants_cuda_graphs else None
    for block in tower.attention_blocks():
        if account := overrides.kept(block, Account):
            names, attention = positional_names(type(block).forward), tower.family.attention
            state = FamilyBlock(
                account, patched.notices, compiler, attention=attention, names=names, interface=patched.watch.interface
            )
            blocks.install(block, state)
