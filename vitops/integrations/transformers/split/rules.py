"""Where a tower may be cut, how its outputs join, and what a part costs. The first two are found on a tiny copy."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from vitops.integrations.arguments import tensors_of
from vitops.integrations.threads import on_its_own_thread
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.layouts.layout import Layout, Size, patch_shape
from vitops.integrations.transformers.patch.plan import tiny_copy
from vitops.integrations.transformers.split.joining import Dims, Stretch, joined, stretches_of, taken_apart
from vitops.integrations.transformers.split.parts import Parts

_TOLERANCE = 1e-4
# Sizes that differ in every way, so that no output is in proportion to the patches by chance.
_IMAGES: list[Size] = [(1, 5, 6), (1, 2, 2), (1, 3, 3)]
_WITH_A_CLIP: list[Size] = [(1, 5, 6), (3, 2, 4), (1, 3, 3)]


@dataclass(frozen=True)
class Rules:
    dims: Dims
    by_frame: bool = False  # A clip may be cut between its frames.
    is_proportional: bool = False  # Each output has rows in proportion to the patches.
    cost_of_a_patch: int = 1  # These two count multiply-adds.
    cost_of_a_pair: int = 0

    def cost_of(self, patches: int) -> int:
        """Of a part. A clip that cannot be cut is taken to attend as a whole."""
        return patches * (self.cost_of_a_patch + self.cost_of_a_pair * patches)


def proved_rules(tower: Tower) -> Rules:
    """Cut a tiny stock tower in each way, and keep those that give its outputs. What goes wrong is raised as it is."""
    return on_its_own_thread(_by_trial, tower)


def _by_trial(tower: Tower) -> Rules:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layout = tower.family.layout
        has_clips = not getattr(layout, "resampler", None)  # The models of those towers hand them single frames.
        trial = _Trial(tiny_copy(tower), layout, _WITH_A_CLIP if has_clips else _IMAGES)
        rules = Rules({name: _dim_of(value) for name, value in trial.expected.items()}, False, False, *_costs(tower))
        count = len(trial.parts(rules).all)
        if not trial.agrees(rules, [[index] for index in range(count)]):
            raise ValueError("its images see each other")
        by_frame = replace(rules, by_frame=True)
        if len(trial.parts(by_frame).all) > count and trial.agrees(by_frame, [[0], [1], [2, 3], [4]]):
            rules, count = by_frame, count + 2
        skipping = [list(range(first, count, 2)) for first in (0, 1)]
        return replace(rules, is_proportional=trial.agrees(rules, skipping) and trial.is_proportional(rules))


def _dim_of(output: Any) -> int | None:
    """An output of several images that has one row is a batch of one, or else it stands for the whole input."""
    return next((0 if len(x) > 1 else 1 if x.dim() > 2 else None for x in tensors_of(output)), None)


class _Trial:
    def __init__(self, module: nn.Module, layout: Layout, sizes: list[Size]) -> None:
        self._module, self._layout = module, layout
        self._pixels, *others = layout.inputs(module, sizes)
        recorded = [
            name for name in ("hidden_states", *getattr(module, "can_record_outputs", ())) if "attentions" not in name
        ]
        self._keywords = dict(zip(layout.names, others, strict=True)) | {f"output_{name}": True for name in recorded}
        self.expected = module(self._pixels, **self._keywords)

    def parts(self, rules: Rules) -> Parts:
        images = self._layout.images(self._module, self._pixels, self._keywords, patch_shape(self._module))
        assert images is not None
        return Parts(images, self._keywords, self._layout.names, by_frame=rules.by_frame)

    def agrees(self, rules: Rules, pieces: Sequence[Sequence[int]]) -> bool:
        parts = self.parts(rules)
        stretches: list[Stretch] = []
        try:
            for piece in pieces:
                form, tensors = self._run(rules, piece)
                stretches += stretches_of(tensors, form, parts, piece)
        except (RuntimeError, ValueError):  # The tower refuses such a piece, or its outputs cannot be cut so.
            return False
        found, expected = (tensors_of(each) for each in (joined(stretches, form), self.expected))
        pairs = zip(found, expected, strict=True)
        return all(a.shape == b.shape and (a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs)

    def is_proportional(self, rules: Rules) -> bool:
        parts, (form, wholes) = self.parts(rules), taken_apart(self.expected, rules.dims)
        total = parts.patches_in(range(len(parts.all)))
        return all(
            dim is None or x.shape[dim] * total == whole.shape[dim] * parts.all[index].patches
            for index in (0, 1)
            for x, whole, dim in zip(self._run(rules, [index])[1], wholes, form.dims, strict=True)
        )

    def _run(self, rules: Rules, piece: Sequence[int]) -> Any:
        pixels, keywords = self.parts(rules).piece(piece)
        return taken_apart(self._module(pixels, **keywords), rules.dims)


def _costs(tower: Tower) -> tuple[int, int]:
    """For each patch, and for each pair of patches in a segment. Windows cost little beside the linear layers."""
    blocks = tower.attention_blocks()
    config: Any = tower.module.config
    layers: list[Any] = [each for block in tower.blocks() for each in block.modules() if _is_innermost_linear(each)]
    if hasattr(config, "fullatt_block_indexes"):
        full = len(config.fullatt_block_indexes)
    else:
        full = list(getattr(config, "layer_types", None) or ["full_attention"] * len(blocks)).count("full_attention")
    width = min((max(each.in_features, each.out_features) for each in layers), default=0)
    return max(sum(each.in_features * each.out_features for each in layers), 1), 2 * width * full


def _is_innermost_linear(module: nn.Module) -> bool:
    return hasattr(module, "in_features") and not any(map(_is_innermost_linear, module.children()))
