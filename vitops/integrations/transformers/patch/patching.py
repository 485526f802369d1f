"""Patch a model, or refuse it with advice, and undo that."""

from torch import nn

from vitops.integrations.transformers import attention, overrides
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.patch.forward import PatchedTower
from vitops.integrations.transformers.patch.plan import Plan, foreign_parts
from vitops.integrations.transformers.patch.verify import proved_plan
from vitops.kernels.flash import flash_attn


def patch_towers(model: nn.Module) -> list[tuple[Tower, PatchedTower]]:
    towers = find_towers(model)
    if not towers:
        cause = f"{type(model).__name__} is not, and does not hold, a vision tower that vitops knows"
        raise _refusal(model, cause, "docs/models.md lists the families")
    flash_attn.look_again()  # loading the model may have loaded a kernel
    plans = [_plan(tower) for tower in towers]  # before any of them changes
    results = [(tower, plan.apply(tower)) for tower, plan in zip(towers, plans, strict=True)]
    for tower, patched in results:
        for cause, effect in foreign_parts(tower).items():
            patched.notices.give(effect, cause)
    return results


def patch_attention(model: nn.Module) -> None:
    modules = attention.packed_modules(model)
    if not modules:
        raise ValueError(f"no module of {type(model).__name__} passes cu_seqlens to transformers' attention interface")
    attention.select_ours(modules)


def restore(model: nn.Module) -> None:
    for module in model.modules():
        overrides.restore(module)
        attention.restore(module)


def _plan(tower: Tower) -> Plan:
    import transformers

    try:
        return proved_plan(tower)
    except Exception as error:
        found = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        cause = f"{tower.stock_class.__name__} in transformers {transformers.__version__} is not what vitops expects"
        advice = "docs/models.md lists the releases that are tested"
        raise _refusal(tower.module, f"{cause} ({found})", advice) from error


def _refusal(model: nn.Module, cause: str, advice: str) -> ValueError:
    if attention.packed_modules(model):
        advice = "vitops.patch(model, attention_only=True) gives it our attention alone"
    return ValueError(f"{cause}.\n{advice}.")
