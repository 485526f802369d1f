"""Give the towers of a model their splitters."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from vitops.integrations.notices import first_line
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.patch.patching import patch_tower, plan_for
from vitops.integrations.transformers.patch.plan import Plan
from vitops.integrations.transformers.split import obstacles, sharding
from vitops.integrations.transformers.split.rules import Rules, proved_rules
from vitops.integrations.transformers.split.splitter import Splitter


def split(model: nn.Module, max_patches: int | None, group: Any) -> None:
    _check_settings(max_patches, group)
    if not (towers := find_towers(model)):
        raise ValueError(f"{type(model).__name__} is not, and does not hold, a tower of a family that vitops splits")
    given: dict[str, Any] = {"max_patches": max_patches, "group": group}
    settings = {name: value for name, value in given.items() if value is not None}
    for tower, (plan, rules) in [(tower, _prepared(tower, group)) for tower in towers]:
        patched = patch_tower(tower, plan)
        earlier = patched.splitter
        splitter = earlier if isinstance(earlier, Splitter) else Splitter(tower.family.layout, rules, patched.notices)
        patched.splitter = replace(splitter, **settings)


def _check_settings(max_patches: int | None, group: Any) -> None:
    if max_patches is None and group is None:
        raise TypeError("split needs max_patches, a process group, or both; for all ranks pass dist.group.WORLD")
    if max_patches is not None and (not isinstance(max_patches, int) or isinstance(max_patches, bool)):
        raise TypeError(f"max_patches must be an integer, got {max_patches!r}")
    if max_patches is not None and max_patches < 1:
        raise ValueError(f"max_patches must be at least 1, got {max_patches}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that holds this rank, such as mesh.get_group(), got {group!r}")


def _prepared(tower: Tower, group: Any) -> tuple[Plan, Rules]:
    def refuse(cause: str) -> ValueError:
        return ValueError(f"vitops cannot split {type(tower.module).__name__}, because {cause}")

    if not inspection.has_stock_forward(tower.module):
        raise refuse("its forward is not transformers' own")
    if cause := obstacles.why_images_may_meet(tower.module):
        raise refuse(cause)
    if group is not None and sharding.is_sharded_by_head(tower.module, is_running=False):
        raise refuse(obstacles.BY_HEAD)
    if isinstance(plan := plan_for(tower), str):
        raise refuse(plan)
    try:
        return plan, proved_rules(tower)
    except Exception as error:
        raise refuse(f"a tiny copy gives other outputs in pieces ({first_line(error)})") from error
