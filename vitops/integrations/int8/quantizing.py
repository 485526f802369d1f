"""`quantize` and `dequantize`: work out the new weights, and only then change the model, wholly or not at all."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import own_parameters
from vitops.integrations.int8 import budget
from vitops.integrations.int8.candidates import Part, find_parts
from vitops.integrations.int8.layer import Int8Linear, set_weight
from vitops.integrations.int8_weight import Int8Weight, is_int8
from vitops.integrations.threads import on_its_own_thread
from vitops.kernels.cpu.int8 import warn_if_slow

# An encoder keeps what was measured under this name, as plain data that any release can unpickle.
MEASURED = "vitops_int8_error"
_HOOK = "vitops_int8_hook"


def quantize(
    model: nn.Module, samples: Iterable[Mapping[str, Any]] | None, max_error: float | None, decoders: bool
) -> None:
    given, name = _checked(samples, max_error), type(model).__name__
    found = find_parts(model)
    parts = [each for each in found if decoders or not each.is_decoder]
    if not parts:
        remedy = ", and a stack that may be a decoder is left alone: pass decoders=True" * bool(found)
        raise ValueError(f"{name} holds no encoder{remedy}")
    fresh = [each for each in parts if not each.is_quantised]
    layers = [layer.module for each in fresh for layer in each.layers if not layer.why_float]
    if not layers and len(fresh) == len(parts):
        causes = "; ".join(dict.fromkeys(layer.why_float or "" for each in fresh for layer in each.layers))
        raise ValueError(f"no layer of {name} can be int8: {causes or 'its blocks hold no nn.Linear'}")
    if given and len(fresh) < len(parts):
        raise ValueError(f"{name} is already quantised, so there are no floats to measure against: load it again")
    rounded = {layer: _off_this_thread(Int8Weight, layer.weight) for layer in layers}
    verdicts = {}
    if given:
        measure = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu"))(
            budget.measure
        )
        verdicts = _off_this_thread(measure, model, fresh, rounded, given, max_error)
    for verdict in verdicts.values():
        rounded = {layer: each for layer, each in rounded.items() if layer not in verdict.kept_in_float}
    # Warnings come before any change, since they may be set to raise.
    if layers and not rounded:
        warnings.warn(f"vitops: no layer is int8, because none fits max_error={max_error}", stacklevel=3)
    for device in {each.device for each in rounded.values()}:
        warn_if_slow(device)
    # `load_state_dict(assign=True)` puts int8 weights in plain layers.
    rounded |= {each: each.weight for each in model.modules() if type(each) is nn.Linear and is_int8(each)}
    with _all_or_nothing([*rounded, *(each.module for each in fresh)]):
        for layer, weight in rounded.items():
            set_weight(layer, weight)
        for part in fresh:
            vars(part.module).pop(MEASURED, None)
            if measured := verdicts.get(part.module):
                vars(part.module)[MEASURED] = {
                    "error": measured.error,
                    "samples": measured.samples,
                    "max_error": max_error,
                }
        follow_state_dicts(model)


def dequantize(model: nn.Module) -> None:
    layers: list[Any] = [each for each in model.modules() if is_int8(each)]
    trains = all(each.requires_grad for each in model.parameters() if not isinstance(each, Int8Weight))
    floats = {each: nn.Parameter(_off_this_thread(Int8Weight.floats, each.weight), trains) for each in layers}
    with _all_or_nothing(list(model.modules())):
        for module in model.modules():
            vars(module).pop(MEASURED, None)
            if isinstance(module, nn.Linear) and (module in floats or type(module) is Int8Linear):
                set_weight(module, floats.get(module, module.weight))
    for module in model.modules():
        if hook := vars(module).pop(_HOOK, None):
            hook.remove()


def _off_this_thread(work: Any, subject: Tensor | nn.Module, *rest: Any) -> Any:
    """Only for the CPU: another device's work is ordered by the caller's stream."""
    is_on_cpu = all(each.is_cpu for each in ([subject] if isinstance(subject, Tensor) else subject.parameters()))
    return on_its_own_thread(work, subject, *rest) if is_on_cpu else work(subject, *rest)


@contextmanager
def _all_or_nothing(modules: list[nn.Module]) -> Iterator[None]:
    """If the body raises, as under Ctrl-C, each module gets back its class, weights and measured error."""

    def put_back(module: nn.Module, kind: type, attributes: Any, weights: Any, measured: Any) -> None:
        module.__class__ = kind
        object.__setattr__(module, "__dict__", attributes)
        own_parameters(module).update(weights)
        attributes.pop(MEASURED, None)
        attributes.update({MEASURED: measured} if measured else {})

    with ExitStack() as undo:
        for each in modules:
            undo.callback(put_back, each, type(each), vars(each), dict(own_parameters(each)), vars(each).get(MEASURED))
        yield
        undo.pop_all()


def follow_state_dicts(model: nn.Module) -> None:
    if _HOOK not in vars(model):
        vars(model)[_HOOK] = model.register_load_state_dict_pre_hook(take_layer_kinds)


def take_layer_kinds(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """An int8 model's state also says which layers are int8, as a budget chose them. Pickles name this function."""
    if not any(isinstance(each, Int8Weight) for each in state.values()):
        return
    layer: Any
    for path, layer in model.named_modules(prefix=prefix.removesuffix(".")):
        saved: Any = state.get(f"{path}.weight")
        fits = type(layer) in (nn.Linear, Int8Linear) and getattr(saved, "shape", None) == layer.weight.shape
        if fits and isinstance(saved, Int8Weight) != is_int8(layer):
            copy = saved.detach().to(layer.weight.device, layer.weight.dtype, copy=True)
            set_weight(layer, copy if isinstance(copy, Int8Weight) else nn.Parameter(copy))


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


def account_of(encoder: Part) -> Iterator[str]:
    """The lines of `describe`."""
    measured = vars(encoder.module).get(MEASURED)
    if not encoder.is_quantised and not measured:
        return
    in_float = [each for each in encoder.layers if not (is_int8(each.module) and type(each.module) is Int8Linear)]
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
