"""The encoders and decoders of a model, as `patch`, `quantize` and `describe` all see them."""

from collections.abc import Collection

from torch import nn

from vitops.integrations import overrides
from vitops.integrations.blocks.stacks import Stack, find_stacks
from vitops.integrations.records import Record
from vitops.integrations.transformers.families import Tower, find_towers


def towers_and_stacks(model: nn.Module) -> tuple[list[Tower], list[Stack]]:
    """The families' towers, and the other stacks, decoders among them."""
    towers = [each for each in find_towers(model) if not _is_served_as_stacks(each)]
    return towers, stacks_beside(towers, model)


def stacks_beside(towers: Collection[Tower], model: nn.Module) -> list[Stack]:
    return find_stacks(model, outside={each.module for each in towers})


def _is_served_as_stacks(tower: Tower) -> bool:
    """True if `patch` found that the tower's row does not fit it."""
    records = [each for each in tower.module.modules() if overrides.kept(each, Record)]
    return bool(records) and records[0] is not tower.module
