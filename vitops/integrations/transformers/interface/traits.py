"""What a class of attention module is known to do, from its code."""

import inspect
import re
import sys
from functools import cache
from typing import Any, NamedTuple

import torch

from vitops.integrations.source import forwards, names_reached
from vitops.integrations.transformers.implementations import SDPA_FUNCTION

_LIST_OF_WEIGHTS = re.compile(r"all_\w*(attentions|attns)")


class Traits(NamedTuple):
    is_packed: bool
    compares_the_name: bool  # Its `forward` does something for "sdpa" alone, as several do in transformers 5.17.
    builds_top_k_masks: bool
    collects_weights: bool  # Its model gathers attention weights by hand, so no hook shows when they are wanted.
    eager_takes_a_cap: bool  # Otherwise its eager function ignores `softcap`, like any keyword that it does not know.
    is_beside_a_decoder: bool  # Its file also holds a model's decoder.
    eager_home: str  # These two name the function that it falls back on. One file may hold several.
    eager_name: str


def traits_of(module: Any) -> Traits:
    return Traits(*_as_constants(module if isinstance(module, type) else type(module)))


@torch.compiler.assume_constant_result
def _as_constants(kind: Any) -> tuple[Any, ...]:
    return _read(kind)


@cache
def _read(kind: type) -> tuple[Any, ...]:
    names = names_reached(kind, {})
    parameters = {name for each in forwards(kind) for name in inspect.signature(each).parameters}
    homes = [sys.modules[each.__module__] for each in forwards(kind) if each.__module__ in sys.modules]
    classes = [each for home in homes for each in vars(home).values() if inspect.getmodule(each) is home]
    variables = {
        name for each in classes if isinstance(each, type) for f in forwards(each) for name in f.__code__.co_varnames
    }
    eager = [
        (home.__name__, name)
        for name in (*sorted(names), "eager_attention_forward")
        for home in homes
        if "eager" in name and inspect.isfunction(getattr(home, name, None))
    ]
    collects_weights = "output_attentions" in parameters or any(map(_LIST_OF_WEIGHTS.fullmatch, variables))
    builds_top_k_masks = "topk_indices" in names
    constants = [each for f in forwards(kind) for each in f.__code__.co_consts]
    compares_the_name = any(each == "sdpa" or (isinstance(each, tuple) and "sdpa" in each) for each in constants)
    takes_a_cap = (
        bool(eager) and "softcap" in inspect.signature(getattr(sys.modules[eager[0][0]], eager[0][1])).parameters
    )
    flags = "cu_seqlens" in parameters, compares_the_name, builds_top_k_masks, collects_weights, takes_a_cap
    return (
        *flags,
        any(each.__name__.endswith("Decoder") for each in classes if isinstance(each, type)),
        *(eager[0] if eager else SDPA_FUNCTION),
    )
