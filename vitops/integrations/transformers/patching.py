"""`patch` and `unpatch`."""

from typing import TypeVar

from torch import nn

from vitops.integrations.transformers import overrides, plan
from vitops.integrations.transformers.families import find_towers, refusal
from vitops.integrations.transformers.verify import verify

Model = TypeVar("Model", bound=nn.Module)

_STOCK_CONFIG = "_vitops_stock_config"


def patch(model: Model, *, attention_only: bool = False) -> Model:
    """Route a transformers vision tower, or each one that `model` holds, through our ops. Returns `model`.

    It changes this instance alone, in place, and leaves `state_dict` and the outputs' form as they were.
    An unknown or altered tower raises `ValueError` before anything changes.

    With `attention_only`, any model that passes `cu_seqlens` to transformers' attention interface gets
    our attention and nothing else, with no promise that it compiles as one graph.
    """
    check_module(model)
    if attention_only:
        from vitops.integrations.transformers.attention_only import patch_attention

        patch_attention(model, _STOCK_CONFIG)
        return model
    towers = find_towers(model)
    if not towers:
        raise refusal(f"{type(model).__name__} is not, and does not hold, a vision tower that vitops knows")
    stock = [tower for tower in towers if not overrides.is_overridden(tower.module, "forward")]
    for tower in stock:
        verify(tower)
    for replacement in [each for tower in stock for each in plan.replacements(tower)]:
        replacement.apply()
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch` and `compile` on `model` and all that it holds. Returns `model`."""
    check_module(model)
    for module in model.modules():
        overrides.restore(module)
        if stock := vars(module).pop(_STOCK_CONFIG, None):
            stock.restore(module)
    return model


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
