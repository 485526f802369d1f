"""`quantize`: choose the layers, round their weights, and only then change the model."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import nn

from vitops.integrations.int8 import budget
from vitops.integrations.int8.candidates import Encoder, find_encoders
from vitops.integrations.int8.layer import Int8Linear, Rounded
from vitops.integrations.notices import Notices
from vitops.integrations.threads import on_its_own_thread
from vitops.kernels.cpu.int8 import warn_if_slow

# An encoder keeps what was measured under this name, as plain data that any release can unpickle.
_MEASURED = "vitops_int8_error"


def quantize(model: nn.Module, samples: Iterable[Mapping[str, Any]] | None, max_error: float | None) -> None:
    given = _checked(samples, max_error)
    encoders = find_encoders(model)
    if not encoders:
        raise ValueError(f"{type(model).__name__} holds no encoder, and a decoder is left alone")
    fresh = [each for each in encoders if not each.is_quantised]
    layers = [layer.module for each in fresh for layer in each.layers if not layer.why_float]
    if not layers and len(fresh) == len(encoders):
        causes = "; ".join(dict.fromkeys(layer.why_float or "" for each in fresh for layer in each.layers))
        raise ValueError(f"no layer of {type(model).__name__} can be int8: {causes or 'its blocks hold no nn.Linear'}")
    if given and len(fresh) < len(encoders):
        raise ValueError(
            f"{type(model).__name__} is already quantised, so there are no floats to measure against: load it again"
        )
    # Another device's work is ordered by the caller's stream.
    run: Any = on_its_own_thread if all(each.is_cpu for each in model.parameters()) else lambda work, *args: work(*args)
    rounded = {layer: run(Rounded.of, layer.weight) for layer in layers}
    as_the_caller = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))
    verdicts = run(as_the_caller(budget.measure), model, fresh, rounded, given, max_error) if given else {}
    for verdict in verdicts.values():
        rounded = {layer: each for layer, each in rounded.items() if layer not in verdict.kept_in_float}
    # Warnings come before any change, since they may be set to raise.
    if layers and not rounded:
        warnings.warn(f"vitops: no layer is int8, because none fits max_error={max_error}", stacklevel=3)
    for device in {each.codes.device for each in rounded.values()}:
        warn_if_slow(device)
    notices = Notices()
    for layer, each in rounded.items():
        Int8Linear.take_over(layer, each, notices)
    for encoder in fresh:
        vars(encoder.module).pop(_MEASURED, None)
        if encoder.module in verdicts:
            verdict = verdicts[encoder.module]
            vars(encoder.module)[_MEASURED] = {
                "error": verdict.error,
                "samples": verdict.samples,
                "max_error": max_error,
            }


def _checked(samples: Iterable[Mapping[str, Any]] | None, max_error: float | None) -> list[Mapping[str, Any]]:
    if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < 1):
        raise ValueError(f"max_error must be a fraction between 0 and 1, such as 0.04, got {max_error!r}")
    if samples is None:
        if max_error is not None:
            raise ValueError("max_error needs samples, on which the error is measured")
        return []
    given = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, Mapping) else [None]
    if not all(isinstance(each, Mapping) for each in given):
        raise TypeError("samples must be a list of dicts, each with the keywords for one call of the model")
    if not given:
        raise ValueError("samples is empty")
    return given  # type: ignore[return-value]


def account_of(encoder: Encoder) -> Iterator[str]:
    """The lines of `describe`."""
    measured = vars(encoder.module).get(_MEASURED)
    if not encoder.is_quantised and not measured:
        return
    in_float = [each for each in encoder.layers if not isinstance(each.module, Int8Linear)]
    yield f"int8: {len(encoder.layers) - len(in_float)} of the blocks' {len(encoder.layers)} linear layers"
    by_budget = "it came after vitops.quantize"
    if measured and measured["max_error"]:
        by_budget = f"of max_error={measured['max_error']}" if measured["samples"] else "no sample reached it"
    paths = {module: path for path, module in encoder.module.named_modules()}
    for cause in dict.fromkeys(each.why_float for each in in_float):
        names = ", ".join(paths[each.module] for each in in_float if each.why_float == cause)
        yield f"in float, because {cause or by_budget}: {names}"
    if measured and measured["samples"]:
        yield "int8 error: {error:.2%} on the worst of {samples} sample calls, measured in float32".format(**measured)
    else:
        yield "int8 error: not measured"
