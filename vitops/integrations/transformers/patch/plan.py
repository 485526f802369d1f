"""Which methods of a tower's modules are replaced, and the proof that this changes no answer."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from vitops.integrations import overrides
from vitops.integrations.arguments import positional_names
from vitops.integrations.records import Record
from vitops.integrations.rewrites import rewrite_of
from vitops.integrations.source import is_library_code
from vitops.integrations.transformers import inspection, miniature
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.implementations import SDPA_FUNCTION, why_foreign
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
    plain_rotaries: dict[str, type[nn.Module]]  # by path: those whose frequencies we can work out anew
    on_the_route: dict[str, type[nn.Module]]  # `Watch` explains this and the next.
    stood_in_for: dict[str, type[nn.Module]]
    patch_shape: tuple[int, ...]

    @staticmethod
    def of(stock: Tower) -> "Plan":
        modules, family = dict(stock.module.named_modules()), stock.family
        rotaries = [path for path, each in modules.items() if type(each).__name__.endswith("RotaryEmbedding")]
        exact = [path for path in rotaries if rotary.has_plain_frequencies(modules[path])]
        route = [*accumulate(family.blocks.split(".")[:-1], "{}.{}".format), *rotaries, *family.layout.route()]
        # A replaced encoder still runs its own code.
        stood_in_for = [
            "",
            *(path for path in modules if _pattern_for(path, family.layout.replacements().keys() - {"encoder"})),
        ]
        classes = ({path: type(modules[path]) for path in paths} for paths in (exact, route, stood_in_for))
        attention_class = type(getattr(stock.attention_blocks()[0], family.attention.name))
        if not is_library_code(attention_class.forward):
            raise ValueError(f"{attention_class.__name__}.forward has been replaced")
        return Plan(attention_class, *classes, patch_shape(stock.module))  # type: ignore[call-arg, arg-type]

    def apply(self, tower: Tower) -> forward.PatchedTower:
        """Patch each module that is as we expect and not yet patched. One with a user's `forward` is left alone."""
        patched: forward.PatchedTower = overrides.kept(tower.module, forward.PatchedTower) or self._patch_forward(tower)
        replacements, watch = tower.family.layout.replacements(), patched.watch
        patched.attention.rewrite = rewrite_of(self.attention_class, SDPA_FUNCTION)
        watch.interface = selecting.interface_of(self.attention_class)
        watch.stood_in_for = {path: rewrite_of(kind) for path, kind in self.stood_in_for.items()}
        watch.on_the_route = {path: rewrite_of(kind) for path, kind in self.on_the_route.items()}
        for path, module in tower.module.named_modules():
            if not inspection.has_stock_forward(module):
                continue
            stock_forward, is_new = type(module).forward, overrides.state_of(module) is None
            if stock_forward is self.attention_class.forward:
                selecting.select(module, patched.notices, tower.family.attention.returns_weights, is_final=True)
                if is_new:
                    overrides.override(module, attention.forward, patched.attention)
            elif type(module) in (nn.Conv2d, nn.Conv3d):
                if overrides.state_of(module) is not (
                    rewrite := rewrite_of(type(module), ("torch.nn.functional", "linear"))
                ):
                    overrides.override(module, convolution.forward, rewrite)
            elif is_new and type(module) is self.plain_rotaries.get(path):
                overrides.override(module, rotary.forward, stock_forward)
            elif is_new and (pattern := _pattern_for(path, replacements)):
                overrides.override(module, replacements[pattern], watch)
        for path, _, name in (each.partition(":") for each in replacements if ":" in each):
            module = tower.module.get_submodule(path)
            if name not in vars(module) and is_library_code(getattr(type(module), name)):
                overrides.override(module, replacements[f"{path}:{name}"], watch, name)
        return patched

    def _patch_forward(self, tower: Tower) -> forward.PatchedTower:
        module, family, stock_forward, record = tower.module, tower.family, tower.stock_class.forward, Record()
        names, rewrite = positional_names(self.attention_class.forward), rewrite_of(self.attention_class, SDPA_FUNCTION)
        patched = forward.PatchedTower(
            family.layout,
            stock_forward if is_library_code(stock_forward) else None,
            positional_names(stock_forward),
            self.patch_shape,
            Watch(module, family.blocks, family.attention, record.notices),
            record.notices,
            attention.Patched(family.attention, names, record.notices, rewrite),
        )
        overrides.keep(module, record)
        overrides.keep(module, patched)
        if not overrides.has_foreign_forward(module):
            overrides.override(module, forward.forward, patched)
        return patched


def _pattern_for(path: str, patterns: Iterable[str]) -> str | None:
    return next((each for each in patterns if fnmatchcase(path, each)), None)


def proved_plan(tower: Tower) -> Plan:
    """Build a tiny tower from the installed class and the user's config, and require stock's outputs from it patched.

    Version numbers and signatures would miss a changed formula. Whatever goes wrong is raised as it is.
    """
    with torch.no_grad(), use_backend("reference"):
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
                if not all(_agree(each, stock) for each in ours):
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
