"""Patch a model, or refuse it with advice, and undo that."""

from torch import nn

from vitops.integrations.transformers import overrides
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.patch.forward import PatchedTower
from vitops.integrations.transformers.patch.plan import Plan, foreign_parts
from vitops.integrations.transformers.patch.verify import proved_plan
from vitops.kernels.flash import flash_attn


def patch_towers(model: nn.Module) -> list[tuple[Tower, PatchedTower]]:
    towers = find_towers(model)
    if not towers:
        raise no_tower(model)
    flash_attn.look_again()  # loading the model may have loaded a kernel
    plans = []
    for tower in towers:  # before any of them changes
        try:
            plans.append((tower, _plan(tower)))
        except ValueError as refusal:
            if not tower.family.layout.is_audio or all(each.family.layout.is_audio for each in towers):
                raise
            Notices().give("an audio encoder is left as it is", str(refusal).splitlines()[0])
    results = [(tower, plan.apply(tower)) for tower, plan in plans]
    for tower, patched in results:
        for cause, effect in foreign_parts(tower).items():
            patched.notices.give(effect, cause)
    return results


def no_tower(model: nn.Module) -> ValueError:
    cause = f"{type(model).__name__} is not, and does not hold, a vision tower that vitops knows"
    return _refusal(model, cause, "docs/models.md lists the families")


def patch_attention(model: nn.Module) -> None:
    modules = selecting.attention_modules(model)
    if not modules:
        raise ValueError(f"no module of {type(model).__name__} uses transformers' attention interface")
    selecting.select_ours(modules)


def restore(model: nn.Module) -> None:
    for module in model.modules():
        overrides.restore(module)
        selecting.restore(module)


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
    if selecting.attention_modules(model):
        advice = "vitops.patch(model, attention_only=True) gives it our attention alone"
    return ValueError(f"{cause}.\n{advice}.")
