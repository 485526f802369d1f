"""`export`: a tower as one program for every grid."""

from typing import Any

import torch
from torch import Tensor, nn

from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.miniature import random_pixels
from vitops.integrations.transformers.patching import check_module, patch


class _PlainOutputs(nn.Module):
    """A program that returned a `ModelOutput` would load only with transformers imported."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, pixels: Tensor, grid_thw: Tensor) -> dict[str, Any]:
        return dict(self.tower(pixels, grid_thw=grid_thw, return_dict=True))


def export(tower: nn.Module) -> "torch.export.ExportedProgram":
    """Patch `tower`, or the one tower that it holds, and export it.

    The program takes `(pixels, grid_thw)` of any size, both on the tower's device, with the pixels in its
    dtype. It returns a dict of the tower's outputs under their stock names.
    """
    from torch.fx.experimental import _config as shape_config

    check_module(tower)
    towers = find_towers(tower)
    if len(towers) > 1:
        raise ValueError(f"{type(tower).__name__} holds {len(towers)} towers: pass the one to export")
    patch(tower)
    module: Any = towers[0].module
    family, merge_size = towers[0].family, module.config.spatial_merge_size
    grid_thw = torch.tensor([[1, 2 * merge_size, 3 * merge_size]] * 2, device="cpu")
    pixels = random_pixels(module, family, grid_thw)
    any_size = torch.export.Dim.DYNAMIC
    # Otherwise the program would assume that no size is 0 or 1, and reject a single image.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(
            _PlainOutputs(module),
            (pixels, grid_thw.to(pixels.device)),
            dynamic_shapes=({family.patch_dim: any_size}, {0: any_size}),
            strict=False,
        )
