"""The connector that takes a tower of tiles to the language model, in a form that is exported for every size."""

from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import assert_on_device
from vitops.integrations.rewrites import rewrite_of
from vitops.integrations.transformers.families import Tower
from vitops.integrations.transformers.layouts.layout import Program
from vitops.integrations.watching import HOOKS, USER_CODE, why_watched

OUTPUT = "pooler_output"  # its name in what `get_image_features` returns
_CONNECTORS = ("Idefics3Connector", "SmolVLMConnector")


def connector_of(model: nn.Module, tower: Tower) -> Any:
    """The connector that stands beside the tower. It raises if there is none that we can export."""
    holders = [each for each in model.modules() if tower.module in each.children()]
    beside = [getattr(each, "connector", None) for each in holders]
    found = next((each for each in beside if any(kind.__name__ in _CONNECTORS for kind in type(each).__mro__)), None)
    if found is None:
        raise ValueError(
            f"connector=True needs a whole Idefics3 or SmolVLM model, and {type(model).__name__} holds no connector "
            "of theirs beside its tower"
        )
    if why_watched(HOOKS | USER_CODE, [found]) or rewrite_of(type(found)).why_not(found):
        raise ValueError(f"vitops cannot export {type(found).__name__}, because it has hooks or code of your own")
    dtype, held = next(tower.module.parameters()).dtype, {each.dtype for each in found.parameters()}
    if held != {dtype}:
        raise ValueError(f"the connector's weights must be in the tower's {dtype}, got {sorted(map(str, held))}")
    return found


def square_tiles(tower: Tower, connector: Any, squares: int) -> tuple[Tensor, ...]:
    """Inputs that the connector takes: three tiles that give this many tokens a side, of which two are padded."""
    side = squares * connector.scale_factor
    return tower.family.layout.inputs(tower.module, [(1, side, side), (1, side - 1, 2), (1, 1, side)])


def with_connector(program: Program, tower: Tower, connector: Any) -> Program:
    config: Any = tower.module.config
    module = _Connected(program.module, connector, config.patch_size)
    return Program(module, square_tiles(tower, connector, 2), program.dynamic_dims)


class _Connected(nn.Module):
    """The connector takes the root of its input's length, which would fix the size of a tile in a trace.

    Each of its tokens comes from one square of patches, so it is given each square as a tile of its own.
    """

    def __init__(self, exported: nn.Module, connector: Any, patch_size: int) -> None:
        super().__init__()
        self.exported, self.connector, self.patch_size = exported, connector, patch_size

    def forward(self, pixels: Tensor, patch_attention_mask: Tensor) -> dict[str, Any]:
        outputs, scale = self.exported(pixels, patch_attention_mask), self.connector.scale_factor
        states, rows, columns = outputs["last_hidden_state"], *(size // self.patch_size for size in pixels.shape[2:])
        side = torch.full((), rows, dtype=torch.int64, device=states.device)
        message = f"the connector needs square tiles, with a multiple of {scale} patches a side"
        assert_on_device((side == columns) & (side % scale == 0), message)

        down, across, within = (torch.arange(n, device=states.device) for n in (rows // scale, columns // scale, scale))
        corners = (down[:, None] * side + across).flatten() * scale
        squares = states[:, corners[:, None] + (within[:, None] * side + within).flatten()]
        tokens = self.connector(squares.flatten(0, 1))
        return outputs | {OUTPUT: tokens.view(*squares.shape[:2], tokens.shape[2])}
