"""How a tower's weights are spread over ranks, which decides how often each rank must run it."""

import sys
from typing import Any

from torch import nn

from vitops._internals.torch import hooks_of
from vitops.integrations.transformers.split.ranks import told

_TENSOR_PARALLELISM = ("torch.distributed.tensor.", "transformers.integrations.tensor_parallel")


def _instances(values: Any, module: str, name: str) -> list[Any]:
    """A process that has not imported the class has no instance of it."""
    kind = getattr(sys.modules.get(module), name, None)
    return [each for each in values if isinstance(each, kind)] if kind else []


def _dtensors(module: nn.Module) -> list[Any]:
    return _instances(module.parameters(), "torch.distributed.tensor", "DTensor")


def is_sharded_by_head(tower: nn.Module) -> bool:
    """FSDP2 makes DTensors of weights too, but only tensor parallelism hooks a layer to spread its inputs."""
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks_of(*tower.modules()))
    return any(home.startswith(_TENSOR_PARALLELISM) for home in homes)


def lockstep_groups(tower: nn.Module) -> list[Any]:
    """The process groups in which every rank must enter each of the tower's modules equally often."""
    inside = [each for each in tower.modules() if each is not tower]
    groups = [
        each.process_group for each in _instances(inside, "torch.distributed.fsdp", "FullyShardedDataParallel")[:1]
    ]
    for module in _instances(inside, "torch.distributed.fsdp", "FSDPModule"):
        if not _dtensors(module):  # It has kept its weights whole since its last pass, and they do not name their mesh.
            module.reshard()
        groups += [group for x in _dtensors(module)[:1] for group in x.device_mesh.get_all_groups()]
    return list(dict.fromkeys(groups))


def most_pieces(count: int, groups: list[Any]) -> int:
    for group in groups:
        count = max(told(count, group))
    return count


def why_sharding_is_unknown(tower: nn.Module) -> str | None:
    is_by_deepspeed = any(hasattr(each, "ds_id") for each in tower.parameters())
    return "DeepSpeed has sharded its weights, and vitops cannot keep those ranks in step" if is_by_deepspeed else None
