"""The error that int8 layers cause on samples, and the layers that must stay in float to bound it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from vitops.integrations.int8.candidates import Layer, Part
from vitops.integrations.int8.trials import Call, Trial, calls_of_encoders
from vitops.integrations.int8_weight import Int8Weight
from vitops.integrations.threads import stop_if_abandoned

# Some inputs do worse than every sample, so the samples are held to this share of the budget.
_AIM = 0.85


@dataclass(frozen=True)
class Verdict:
    kept_in_float: Collection[nn.Module]
    error: float
    samples: int


def measure(
    model: nn.Module,
    encoders: list[Part],
    rounded: Mapping[nn.Linear, Int8Weight],
    samples: Sequence[Mapping[str, Any]],
    max_error: float | None,
) -> dict[nn.Module, Verdict]:
    """A verdict for each encoder's module. The model is run once on each sample, and the rest is done on copies."""
    from rich.console import Console
    from rich.progress import Progress

    verdicts: dict[nn.Module, Verdict] = {}
    with Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as progress:

        def track(steps: Sequence[Any], what: str) -> Iterable[Any]:
            for step in progress.track(steps, description=f"vitops: {what}"):
                stop_if_abandoned()
                yield step

        for whole, calls, parts in calls_of_encoders(model, encoders, track(samples, "running the samples")):
            layers = [layer for each in parts for layer in each.layers if layer.module in rounded]
            verdict = _verdict(whole, calls, {layer: rounded[layer.module] for layer in layers}, max_error, track)
            verdicts |= {each.module: verdict for each in parts}
    if not verdicts:
        raise ValueError(f"no sample reaches an encoder of {type(model).__name__}")
    for each in encoders:  # An error that cannot be measured is not within a budget.
        verdicts.setdefault(each.module, Verdict({layer.module for layer in each.layers if max_error}, 0, 0))
    return verdicts


def _verdict(
    whole: nn.Module,
    calls: list[Call],
    rounded: dict[Layer, Int8Weight],
    max_error: float | None,
    track: Callable[[Sequence[Any], str], Iterable[Any]],
) -> Verdict:
    trial = Trial(whole, calls, {layer.module: each for layer, each in rounded.items()})
    (exact,) = (list(trial.outputs(layers)) for layers in track([()], "running in float32"))

    def error_with(layers: Iterable[Layer]) -> float:
        return max(trial.errors([each.module for each in layers], exact))

    (error,) = map(error_with, track([rounded], "running in int8"))
    if rounded and error == 0:
        raise ValueError(
            f"int8 layers make no difference to a copy of {type(whole).__name__}, so no error can be measured: "
            "if a function in place of its forward, or a hook, refers to the original, add that after vitops.quantize"
        )
    if max_error is None or error <= _AIM * max_error:
        return Verdict((), error, len(calls))
    order = _cheapest_first(list(rounded), lambda layers: sum(each**2 for each in trial.errors(layers, exact)), track)
    fits, too_many, error = 0, len(order), 0
    for _ in track(range(len(order).bit_length()), "fitting the budget"):
        if (count := (fits + too_many) // 2) > fits:
            found = error_with(order[:count])
            fits, too_many, error = (count, too_many, found) if found <= _AIM * max_error else (fits, count, error)
    return Verdict({each.module for each in order[fits:]}, error, len(calls))


def _cheapest_first(
    layers: list[Layer],
    squared_error_with: Callable[[list[nn.Linear]], float],
    track: Callable[[Sequence[Any], str], Iterable[Any]],
) -> list[Layer]:
    """By the error that each adds for the work that it saves.

    A layer's cost is taken to be its block's times that of its name in all the blocks. So there is one pass for each
    block and each name, and not one for each layer.
    """
    groups: dict[object, list[nn.Linear]] = defaultdict(list)
    for layer in layers:
        groups[layer.block].append(layer.module)
        groups[type(layer.block), layer.name].append(layer.module)
    costs = {
        key: squared_error_with(members) / sum(each.weight.numel() for each in members)
        for key, members in track(list(groups.items()), "ranking the layers")
    }
    return sorted(layers, key=lambda layer: costs[layer.block] * costs[type(layer.block), layer.name])
