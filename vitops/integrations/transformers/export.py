"""`export`: a tower as one program for inputs of every size."""

import torch
from torch import nn

from vitops._internals.torch import without_assuming_sizes_above_one
from vitops.integrations.transformers import inspection
from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.patch.patching import patch_towers


def export_tower(model: nn.Module) -> "torch.export.ExportedProgram":
    towers = find_towers(model)
    if len(towers) > 1:
        raise ValueError(f"{type(model).__name__} holds {len(towers)} towers: pass the one to export")
    if towers and not inspection.has_stock_forward(towers[0].module):
        name = type(towers[0].module).__name__
        raise ValueError(f"{name}.forward is not transformers' own, so vitops cannot export it for every size")
    with without_assuming_sizes_above_one():  # or the program would reject a single image
        ((tower, _),) = patch_towers(model)
        program = tower.family.layout.program(tower.module)
        shapes = tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in program.dynamic_dims)
        return torch.export.export(program.module, program.example, dynamic_shapes=shapes, strict=False)
