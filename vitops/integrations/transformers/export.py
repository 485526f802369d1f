"""`export`: a tower as one program for inputs of every size."""

import torch
from torch import nn

from vitops._internals.torch import without_assuming_sizes_above_one
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.connector import with_connector
from vitops.integrations.transformers.families import Tower, find_towers
from vitops.integrations.transformers.patch.patching import patch_tower, plan_for


def the_tower(model: nn.Module) -> Tower:
    if not (towers := find_towers(model)):
        raise ValueError(
            f"{type(model).__name__} is not, and does not hold, a tower of a family that vitops exports: "
            "torch.export.export and torch.onnx.export serve an encoder that is not packed, patched or not"
        )
    if len(towers) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(towers)} towers: pass the one to export")
    name = type(towers[0].module).__name__
    if cause := towers[0].family.layout.why_not_whole:
        raise ValueError(f"vitops cannot export {name} for every size, because {cause}")
    if not inspection.has_stock_forward(towers[0].module):
        raise ValueError(f"{name}.forward is not transformers' own, so vitops cannot export it for every size")
    for path, module in towers[0].module.named_modules():
        if type(module).__module__.startswith("torch.ao.nn.quantized"):
            raise ValueError(f"vitops cannot export {name}, because quantize_dynamic or its kin has replaced {path}")
    return towers[0]


def export_tower(model: nn.Module, connector: nn.Module | None = None) -> "torch.export.ExportedProgram":
    tower = the_tower(model)
    with without_assuming_sizes_above_one():  # Without this, the program would reject a single image.
        if isinstance(plan := plan_for(tower), str):
            raise ValueError(f"vitops cannot export this tower, because {plan}")
        if cause := patch_tower(tower, plan).watch.why_not_rewritten():
            raise ValueError(f"vitops cannot export this tower, because {cause}")
        program = tower.family.layout.program(tower.module)
        if connector is not None:
            program = with_connector(program, tower, connector)
        shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in program.dynamic_dims)
        return torch.export.export(program.module, program.example, dynamic_shapes=shapes, strict=False)
