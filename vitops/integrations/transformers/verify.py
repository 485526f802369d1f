"""Refuse a tower that is not what its row expects, before anything changes.

Version numbers and signatures would miss a changed formula. So we build a tiny tower from the installed
class and the user's config, and require the same outputs from it stock and patched.
"""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from vitops.integrations.transformers import miniature, overrides, parts, plan
from vitops.integrations.transformers.families import Tower, refusal
from vitops.kernels.choice.registry import use_backend
from vitops.ops.tables import frequencies

_TOLERANCE = 1e-4


def verify(tower: Tower) -> None:
    import transformers

    name = tower.stock_class.__name__
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad(), use_backend("reference"):
            probe = _probe(tower)
    except Exception as error:
        found = f"{type(error).__name__}: {error}"
        raise refusal(
            f"{name} in transformers {transformers.__version__} is not what vitops expects ({found})"
        ) from error
    if difference := _difference(tower, probe):
        raise refusal(f"this {name} has been altered: {difference}")


def _probe(tower: Tower) -> Tower:
    config: Any = tower.module.config
    module = miniature.tiny_tower(tower.stock_class, miniature.tiny_config(config))
    module.double()  # out of reach of the settings that narrow float32 matrix products
    probe = Tower(module, tower.family, tower.stock_class)
    # Several windows, cut short at both edges; then a second image, or a video where stock takes one.
    merge_size, frames = config.spatial_merge_size, 1 if tower.family.resampler else 2
    grid_thw = torch.tensor([[1, 5 * merge_size, 6 * merge_size], [frames, 2 * merge_size, merge_size]])
    pixels = miniature.random_pixels(module, tower.family, grid_thw)
    stock = module(pixels, grid_thw=grid_thw)
    for replacement in list(plan.replacements(probe)):
        replacement.apply()
    patched = module(pixels, grid_thw=grid_thw)
    for ours, theirs in zip(tree_leaves(dict(patched)), tree_leaves(dict(stock)), strict=True):
        if ours.shape != theirs.shape or not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
            raise ValueError("a tiny copy gives other outputs once it is patched")
    return probe


def _difference(tower: Tower, probe: Tower) -> str | None:
    """How the user's instance departs from the class that the probe proved."""
    ours = list(plan.replacements(tower))
    proved = {(each.function, _method(each)) for each in plan.replacements(probe)}
    for each in ours:
        if (each.function, _method(each)) not in proved or overrides.has_foreign_override(each.module, each.method):
            return f"{type(each.module).__name__}.{each.method} is not transformers' own"
        if each.function is parts.rotary_tables and _is_retuned(each.module):
            return "its rotary module's inv_freq or attention_scaling is not what its config gives"
    replaced = {each.module for each in ours}
    for index, block in enumerate(plan.blocks(tower)):
        if replaced.isdisjoint(block.modules()):
            return f"block {index} has no attention module of transformers' own"
    if parts.rotary_tables in {function for function, _ in proved} - {each.function for each in ours}:
        return "its rotary module is not transformers' own"
    return None


def _is_retuned(rotary: Any) -> bool:
    """We work the frequencies out from the config, so a deliberate change to the module would be lost."""
    if rotary.attention_scaling != 1:
        return True
    if rotary.inv_freq.is_meta:
        return False
    held = rotary.inv_freq.cpu().float()
    expected = frequencies(len(held), rotary.config.rope_parameters["rope_theta"], held.device)
    # What `to_empty` leaves in a buffer is not a falling ladder, and a cast only rounds one.
    is_ladder = held[-1] > 0 and held[0].isfinite() and (held[:-1] > held[1:]).all()
    return bool(is_ladder) and not torch.allclose(held, expected, rtol=2**-7, atol=2**-24)


def _method(replacement: plan.Replacement) -> Any:
    module_class: type[nn.Module] = type(replacement.module)
    return getattr(module_class, replacement.method)
