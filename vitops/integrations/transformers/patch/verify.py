"""Refuse a tower that is not what its row expects, before anything changes.

Version numbers and signatures would miss a changed formula. So we build a tiny tower from the installed
class and the user's config, and require the same outputs from it stock and patched.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from vitops.integrations.transformers import miniature
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.layouts.layout import Pass
from vitops.integrations.transformers.patch.plan import Plan
from vitops.kernels.choice.registry import use_backend

_TOLERANCE = 1e-4


def proved_plan(tower: Tower) -> Plan:
    """Whatever goes wrong with the tiny tower is raised as it is."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad(), use_backend("reference"):
        config: Any = tower.module.config
        module = miniature.tiny_tower(tower.stock_class, miniature.tiny_config(config))
        module.double()  # out of reach of the settings that narrow float32 matrix products
        probe, layout = Tower(module, tower.family, tower.stock_class), tower.family.layout
        examples = layout.examples(module)
        expected = [module(pixels, **keywords) for pixels, keywords in examples]
        plan = Plan.of(probe)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            patched = plan.apply(probe)
            for (pixels, keywords), stock in zip(examples, expected, strict=True):
                as_traced = Pass(module, pixels, keywords, patched.watch, plan.patch_shape, is_readable=False)
                ours = [module(pixels, **keywords), *([] if layout.why_not_whole else [layout.forward(as_traced)])]
                if not all(
                    _agree(layout.comparable(each, keywords), layout.comparable(stock, keywords)) for each in ours
                ):
                    raise ValueError("a tiny copy gives other outputs once it is patched")
    return plan


def _agree(ours: Any, stock: Any) -> bool:
    if isinstance(stock, Tensor):
        return ours.shape == stock.shape and bool((ours - stock).norm() <= _TOLERANCE * stock.norm())
    return len(ours) == len(stock) and all(_agree(ours[index], stock[index]) for index in range(len(stock)))
