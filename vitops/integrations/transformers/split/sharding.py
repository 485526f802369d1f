"""How a tower's weights are spread over ranks, which decides how often each rank must run it."""

import sys
from typing import Any

from torch import nn

from vitops._internals.torch import is_managed_by_fsdp
from vitops.integrations.transformers.split.ranks import told


def _instances(values: Any, module: str, name: str) -> list[Any]:
    """A process that has not imported the class has no instance of it."""
    kind = getattr(sys.modules.get(module), name, None)
    return [each for each in values if isinstance(each, kind)] if kind else []


def _dtensors(module: nn.Module, *, recurse: bool = True) -> list[Any]:
    return _instances(module.parameters(recurse), "torch.distributed.tensor", "DTensor")


def _fsdp2_units(tower: nn.Module) -> list[Any]:
    """Those inside the tower, resharded: weights that are still whole from the last pass do not name their mesh."""
    units = _instances(list(tower.modules())[1:], "torch.distributed.fsdp", "FSDPModule")
    for each in units:
        each.reshard()
    return units


def is_sharded_by_head(tower: nn.Module, *, is_running: bool) -> bool:
    """Whether a layer computes with a part of its weight. FSDP only stores parts, and gathers them for each pass."""
    gathered_later = {each for unit in _fsdp2_units(tower) for each in unit.modules()}
    for module in tower.modules():
        # Once the tower runs, an FSDP unit that is the tower, or is around it, has gathered its weights.
        is_stored = module in gathered_later or (not is_running and is_managed_by_fsdp(module))
        for weight in _dtensors(module, recurse=False):
            if is_running and not is_stored:
                return True
            # FSDP2 shards along the last of its own mesh dimensions. Those of tensor parallelism follow them.
            if not all(each.is_replicate() for each in weight.placements[: -1 if is_stored else None]):
                return True
    return any(map(_holds_a_plain_shard, tower.modules()))


def _holds_a_plain_shard(module: nn.Module) -> bool:
    """A weight may also be small because it is quantised and packed, or because FSDP 1 has flattened it."""
    return isinstance(module, nn.Linear) and any(
        x.dim() == 2 and x.is_floating_point() and x.numel() < module.out_features * module.in_features
        for name, x in module.named_parameters(recurse=False)
        if name == "weight" and type(x) is nn.Parameter
    )


def lockstep_groups(tower: nn.Module) -> list[Any]:
    """The process groups in which every rank must enter each of the tower's modules equally often."""
    inside = [each for each in tower.modules() if each is not tower]
    groups = [
        each.process_group for each in _instances(inside, "torch.distributed.fsdp", "FullyShardedDataParallel")[:1]
    ]
    for unit in _fsdp2_units(tower):
        groups += [group for x in _dtensors(unit)[:1] for group in x.device_mesh.get_all_groups()]
    return list(dict.fromkeys(groups))


def most_pieces(count: int, groups: list[Any]) -> int:
    for group in groups:
        count = max(told(count, group))
    return count


def why_sharding_is_unknown(tower: nn.Module) -> str | None:
    is_by_deepspeed = any(hasattr(each, "ds_id") for each in tower.parameters())
    return "DeepSpeed has sharded its weights, and vitops cannot keep those ranks in step" if is_by_deepspeed else None
