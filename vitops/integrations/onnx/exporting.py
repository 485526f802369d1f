"""From a tower or a program to a checked file."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from vitops._internals import torch as internals
from vitops.integrations.int8_weight import is_int8
from vitops.integrations.onnx import files, hosting, lowering, programs, scatters, translations
from vitops.integrations.onnx.checking import check

# Another count of images than the example's, with a video and with windows that are cut short.
_SECOND_SIZES = [(1, 5, 6), (2, 2, 1), (1, 3, 3)]


@dataclass(frozen=True)
class _Subject:
    program: ExportedProgram
    inputs: list[Any]
    outputs: list[Tensor]  # what PyTorch makes of them
    input_names: list[str] | None = None
    output_names: list[str] | None = None


def export_to(model: nn.Module | ExportedProgram, path: str | os.PathLike[str], connector: bool) -> None:
    with files.replacing(Path(path)) as draft:
        subject = _of_program(model) if isinstance(model, ExportedProgram) else _of_tower(model, connector)
        converted = torch.onnx.export(
            lowering.lowered(subject.program),
            input_names=subject.input_names,
            output_names=subject.output_names,
            opset_version=translations.OPSET,
            custom_translation_table=translations.TABLE,
            verbose=False,
        )
        assert converted is not None
        scatters.remove_races(converted.model)
        files.save(converted.model, draft)
        del converted
        check(draft, subject.inputs, subject.outputs)


def _refuse_int8(is_int8: bool) -> None:
    if is_int8:
        raise ValueError("the int8 layers of vitops.quantize have no ONNX form: export the model in floats")


def _refuse_meta(tensors: Iterable[object]) -> None:
    if any(isinstance(each, Tensor) and each.is_meta for each in tensors):
        raise ValueError("some weights are on the meta device, so they have no values to save: load them first")


def _of_tower(model: nn.Module, wants_connector: bool) -> _Subject:
    from vitops.integrations.transformers import connector as connectors
    from vitops.integrations.transformers.export import export_tower, the_tower

    tower = the_tower(model)
    module, layout = tower.module, tower.family.layout
    connector = connectors.connector_of(model, tower) if wants_connector else None
    parts = nn.ModuleList([module] if connector is None else [module, connector])
    _refuse_int8(any(map(is_int8, parts.modules())))
    _refuse_meta(parts.parameters())
    if (dtype := next(module.parameters()).dtype) not in (torch.float32, torch.float16):
        raise ValueError(f"the tower is in {dtype}, which ONNX runtimes do not run: call .float() or .half() on it")
    inputs = layout.inputs(module, _SECOND_SIZES) if connector is None else connectors.square_tiles(tower, connector, 3)
    with _evaluating(parts):
        with hosting.weights_on_host(parts):
            program = hosting.on_host(export_tower(module, connector))
        pixels, *others = (each.cpu() for each in inputs)
        with torch.no_grad():
            if not all(each.is_cpu for each in parts.parameters()):
                # Another device rounds in its own way, which may put a patch in another row of a position table.
                outputs = program.module()(pixels, *others)
            else:
                keywords = dict(zip(layout.names, others, strict=True))
                outputs = dict(module(pixels, **keywords, return_dict=True))
                if connector is not None:
                    outputs[connectors.OUTPUT] = connector(outputs["last_hidden_state"])
    named = _by_name({name: outputs[name] for name in program.call_spec.out_spec.context})
    return _Subject(program, [pixels, *others], list(named.values()), ["pixel_values", *layout.names], list(named))


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _of_program(program: ExportedProgram) -> _Subject:
    _refuse_int8(any(str(node.target).startswith("vitops.int8_") for node in programs.nodes_of(program)))
    _refuse_meta([*program.state_dict.values(), *program.constants.values()])
    if program.example_inputs is None:
        raise ValueError("the program has lost its example_inputs, on which its file is checked: set them again")
    program = hosting.on_host(program)
    args, kwargs = program.example_inputs
    with torch.no_grad():
        outputs = program.module()(*args, **kwargs)
    leaves = internals.pytree.get().tree_leaves
    tensors = [each for each in leaves(outputs) if each is not None]
    names = list(_by_name(outputs)) if isinstance(outputs, dict) else []
    return _Subject(program, leaves((args, kwargs)), tensors, None, names if len(names) == len(tensors) else None)


def _by_name(outputs: dict[str, Any]) -> dict[str, Any]:
    """A list's entries are `name.0`, `name.1` and so on."""
    named: dict[str, Any] = {}
    for name, value in outputs.items():
        if isinstance(value, list | tuple):
            named |= {f"{name}.{index}": each for index, each in enumerate(value) if each is not None}
        elif value is not None:
            named[str(name)] = value
    return named
