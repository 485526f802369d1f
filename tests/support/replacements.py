"""Things that users replace around a tower. Each takes one, and gives a context in which its outputs differ."""

import sys
from unittest import mock

import torch
import torch.nn.functional as F

from vitops.integrations.transformers.families import find_towers

SDPA = F.scaled_dot_product_attention


def source_of(tower):
    return sys.modules[find_towers(tower)[0].stock_class.__module__]


def sharper_sdpa(tower):
    return mock.patch.object(F, "scaled_dot_product_attention", lambda q, *args, **kwargs: SDPA(3 * q, *args, **kwargs))


class Sharper(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*((3 * args[0], *args[1:]) if function is SDPA else args), **kwargs or {})


def function_mode(tower):
    return Sharper()


def no_rotary(tower):
    return mock.patch.object(source_of(tower), "apply_rotary_pos_emb_vision", lambda q, k, cos, sin: (q, k))


def no_half_turn(tower):
    return mock.patch.object(source_of(tower), "rotate_half", torch.neg)


def doubled_positions(tower):
    """It knows nothing of the keywords by which a tower is handed its positions."""
    stock = source_of(tower).get_vision_position_ids

    def positions(*args, kwargs=None, **options):
        return 2 * stock(*args, **options)

    return mock.patch.object(source_of(tower), "get_vision_position_ids", positions)


def damped_cat(tower):
    cat = torch.cat

    def damped(tensors, dim=0):
        return cat(tensors, dim) * 0.9 if tensors[0].dim() == 4 else cat(tensors, dim)

    return mock.patch.object(torch, "cat", damped)


def damped_negation(tower):
    negate = torch.Tensor.__neg__
    return mock.patch.object(torch.Tensor, "__neg__", lambda x: negate(x) * 0.5)


def damped_float(tower):
    cast = torch.Tensor.float
    return mock.patch.object(torch.Tensor, "float", lambda x: cast(x) * (0.5 if x.dim() == 3 else 1))


OF_ANY_MODEL = [sharper_sdpa, function_mode]


def for_tower(tower):
    needs = {no_rotary: "apply_rotary_pos_emb_vision", no_half_turn: "rotate_half"}
    needs |= dict.fromkeys((damped_cat, damped_float, damped_negation), "apply_rotary_pos_emb_vision")
    needs[doubled_positions] = "get_vision_position_ids"
    return OF_ANY_MODEL + [each for each, name in needs.items() if hasattr(source_of(tower), name)]
