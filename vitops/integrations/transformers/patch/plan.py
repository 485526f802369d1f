"""Which methods of a tower's modules are replaced, and the proof that this changes no answer."""

import warnings
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import CONVERT
from vitops.integrations import overrides
from vitops.integrations.arguments import positional_names
from vitops.integrations.notices import Notices
from vitops.integrations.transformers import inspection, miniature
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.implementations import why_foreign
from vitops.integrations.transformers.interface import selecting
from vitops.integrations.transformers.layouts.layout import Pass, patch_shape
from vitops.integrations.transformers.parts import attention, convolution, rotary
from vitops.integrations.transformers.patch import forward
from vitops.integrations.transformers.watch import Watch
from vitops.kernels.choice.registry import use_backend

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Plan:
    """Where a stock tower keeps the parts that we replace."""

    attention_class: type[nn.Module]
    rotaries: dict[str, type[nn.Module]]  # These are keyed by path.
    plain_rotaries: frozenset[str]  # We can work out the frequencies of these anew.
    patch_shape: tuple[int, ...]

    @staticmethod
    def of(stock: Tower) -> "Plan":
        modules = stock.module.named_modules()
        rotaries = {path: type(each) for path, each in modules if type(each).__name__.endswith("RotaryEmbedding")}
        exact = frozenset(path for path in rotaries if rotary.has_plain_frequencies(stock.module.get_submodule(path)))
        attention_class = type(getattr(stock.attention_blocks()[0], stock.family.attention.name))
        return Plan(attention_class, rotaries, exact, patch_shape(stock.module))

    def apply(self, tower: Tower) -> forward.PatchedTower:
        """Patch each module that is as we expect and not yet patched. The tower's `foreign_parts` are left alone."""
        patched: forward.PatchedTower = overrides.state_of(tower.module) or self._patch_forward(tower)
        replacements = tower.family.layout.replacements()
        for path, module in tower.module.named_modules():
            if overrides.state_of(module) is not None or not inspection.has_stock_forward(module):
                continue
            stock_forward = type(module).forward
            if stock_forward is patched.attention.stock_forward:
                selecting.select(module, patched.notices, shows_weights=tower.family.attention.returns_weights)
                overrides.override(module, attention.forward, patched.attention)
            elif type(module) is self.rotaries.get(path) and path in self.plain_rotaries:
                rotary.refill_if_lost(module, patched.notices)
                overrides.override(module, rotary.forward, stock_forward)
                overrides.override(module, rotary.convert, patched.notices, CONVERT)
            elif type(module) in (nn.Conv2d, nn.Conv3d):
                overrides.override(module, convolution.forward, stock_forward)
            elif pattern := next((each for each in replacements if fnmatchcase(path, each)), None):
                overrides.override(module, replacements[pattern], patched.watch)
        for path, _, name in (each.partition(":") for each in replacements if ":" in each):
            module = tower.module.get_submodule(path)
            if name not in vars(module) and inspection.is_library_code(getattr(type(module), name)):
                overrides.override(module, replacements[f"{path}:{name}"], patched.watch, name)
        return patched

    def _patch_forward(self, tower: Tower) -> forward.PatchedTower:
        module, family, stock_forward = tower.module, tower.family, tower.stock_class.forward
        around_blocks = accumulate(family.blocks.split(".")[:-1], "{}.{}".format)
        route = (*around_blocks, *self.rotaries, *family.layout.route())
        notices, attention_forward = Notices(), self.attention_class.forward
        patched = forward.PatchedTower(
            family.layout,
            stock_forward if inspection.is_library_code(stock_forward) else None,
            positional_names(stock_forward),
            self.patch_shape,
            Watch(module, family.blocks, family.attention, route),
            notices,
            attention.Patched(family.attention, attention_forward, positional_names(attention_forward), notices),
        )
        if not overrides.has_foreign_forward(module):
            overrides.override(module, forward.forward, patched)
        return patched


def foreign_parts(tower: Tower) -> dict[str, str]:
    """Why some of a patched tower runs as it is, and to what effect."""
    found = {}
    if not inspection.has_stock_forward(tower.module):
        cause = f"{type(tower.module).__name__}.forward is not transformers' own"
        found[cause] = "the tower may not compile as one graph, or export"
    for block in tower.attention_blocks():
        module = getattr(block, tower.family.attention.name, block)
        if not any(isinstance(overrides.state_of(each), attention.Patched) for each in module.modules()):
            found[f"{type(module).__name__}.forward is not transformers' own"] = "some attention is left as it is"
    return found


def proved_plan(tower: Tower) -> Plan:
    """Build a tiny tower from the installed class and the user's config, and require stock's outputs from it patched.

    Version numbers and signatures would miss a changed formula. Whatever goes wrong is raised as it is.
    """
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad(), use_backend("reference"):
        module = tiny_copy(tower)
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


def tiny_copy(tower: Tower) -> nn.Module:
    """A stock tower in float64, which is out of reach of the settings that narrow float32 matrix products."""
    name = "eager" if why_foreign("sdpa") else "sdpa"
    config = miniature.tiny_config(tower.module.config, attn_implementation=name)
    return miniature.tiny_tower(tower.stock_class, config).double()
