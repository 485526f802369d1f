"""Running a copy of an encoder on samples, with any choice of its layers in int8."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import pytree
from vitops.integrations.blocks.stacks import find_stacks
from vitops.integrations.int8.candidates import Part
from vitops.integrations.int8.layer import multiply
from vitops.integrations.int8_weight import Int8Weight, without_autocast
from vitops.integrations.linear_layers import fastest_linear
from vitops.integrations.notices import first_line
from vitops.integrations.transformers.interface.selecting import restore_all

Call = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def _repeatably() -> Iterator[None]:
    """Nothing compiles, and an encoder that drops tokens at random drops the same ones each time."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def calls_of_encoders(
    model: nn.Module, encoders: list[Part], samples: Iterable[Mapping[str, Any]]
) -> list[tuple[nn.Module, list[Call], list[Part]]]:
    """The modules whose outputs are judged, each with what the samples give it and the encoders that it holds.

    That is a family's tower. For another stack it is the outermost module that is called and holds no decoder, since
    the blocks' own output says little before its last norm. For a decoder it is the outermost of all.
    """
    decoders = {each.container for each in find_stacks(model) if each.is_decoder}
    others = decoders | {each.module for each in encoders if each.is_tower}
    paths: dict[nn.Module, list[str]] = {
        module: path.split(".") if path else [] for path, module in model.named_modules()
    }

    def around(encoder: Part) -> list[nn.Module]:
        path = paths[encoder.module]
        outer = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        return [*(each for each in outer if encoder.is_decoder or others.isdisjoint(each.modules())), encoder.module]

    choices = {encoder.module: around(encoder) for encoder in encoders}
    calls: dict[nn.Module, list[Call]] = defaultdict(list)

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[module].append(pytree.get().tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

    with ExitStack() as undo, _repeatably():
        for module in {each for around_one in choices.values() for each in around_one}:
            undo.enter_context(module.register_forward_pre_hook(record, with_kwargs=True, prepend=True))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for sample in samples:
            model(**sample)
    held = defaultdict(list)
    for encoder in encoders:
        if called := [each for each in choices[encoder.module] if each in calls]:
            held[called[0]].append(encoder)
    return [(whole, calls[whole], parts) for whole, parts in held.items()]


class Trial:
    """It runs in float32. In half precision any change moves the output by a few percent, which would hide ours."""

    def __init__(self, whole: nn.Module, calls: list[Call], rounded: Mapping[nn.Linear, Int8Weight]) -> None:
        # The copy shares the weights of these layers, unless they are cast.
        shared = {id(each.weight): nn.Parameter(each.weight.data, requires_grad=False) for each in rounded}
        try:
            self._whole, layers = copy.deepcopy((whole, list(rounded)), shared)
        except (TypeError, RuntimeError) as error:
            name = type(whole).__name__
            raise ValueError(
                f"the error is measured on a copy of {name}, which failed ({first_line(error)})"
            ) from error
        restore_all(self._whole)
        self._whole.eval().float()
        self._calls = calls
        self._in_int8: set[nn.Linear] = set()
        for (original, each), layer in zip(rounded.items(), layers, strict=True):
            layer.forward = partial(_multiply, self._in_int8, original, layer.weight, each, layer.bias)  # type: ignore[method-assign]

    def outputs(self, in_int8: Collection[nn.Linear]) -> Iterator[list[Tensor]]:
        """For each call, the floats in its output."""
        self._in_int8.clear()
        self._in_int8.update(in_int8)
        for call in self._calls:
            args, kwargs = pytree.get().tree_map_only(Tensor, _fresh, call)
            with _repeatably(), without_autocast():
                output = self._whole(*args, **kwargs)
            floats = [x for x in pytree.get().tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]
            if not any(x.isfinite().any() for x in floats) and not in_int8:
                name = type(self._whole).__name__
                raise ValueError(
                    f"{name} returns no finite floats in a tensor, tuple, list or dict, so no error can be measured"
                )
            yield floats

    def errors(self, in_int8: Collection[nn.Linear], exact: list[list[Tensor]]) -> list[float]:
        """For each call, the relative error of its worst output."""
        return [max(map(_error, found, right)) for found, right in zip(self.outputs(in_int8), exact, strict=True)]


def _fresh(x: Tensor) -> Tensor:
    return x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)


def _multiply(
    in_int8: set[nn.Linear],
    original: nn.Linear,
    weight: Tensor,
    rounded: Int8Weight,
    bias: Tensor | None,
    input: Tensor,
) -> Tensor:
    return multiply(input, rounded, bias) if original in in_int8 else fastest_linear(input, weight, bias)


def _error(found: Tensor, exact: Tensor) -> float:
    """Places that are not finite in float32, such as masked logits, do not count."""
    if found.shape != exact.shape:
        return math.inf
    counts = exact.isfinite()
    distance = (found[counts].float() - exact[counts]).norm()
    return (distance / exact[counts].norm()).nan_to_num(math.inf).item() if distance != 0 else 0.0
