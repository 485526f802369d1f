"""Put the outputs of pieces together, as the tower would have given them for the whole input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops.integrations.arguments import map_tensors, model_output
from vitops.integrations.transformers.split.parts import Parts, runs_of

# For each output's name, the dimension along which it joins. None takes the output of the first part.
Dims = Mapping[str, int | None]


class Form(NamedTuple):
    """The structure of a tower's outputs, with no tensor in it."""

    kind: type
    places: dict[str, Any]  # This is like the outputs, with a tensor of one index in the place of each of theirs.
    dims: list[int | None]  # There is one for each distinct tensor, since a hidden state may be an output too.

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return model_output(
            self.kind, {name: map_tensors(lambda at: tensors[int(at)], x) for name, x in self.places.items()}
        )


class Stretch(NamedTuple):
    """The outputs of some neighbouring parts."""

    first: int  # the index of the first
    tensors: Sequence[Tensor]


def taken_apart(outputs: Any, dims: Dims) -> tuple[Form, list[Tensor]]:
    found: dict[int, tuple[int, Tensor, int | None]] = {}

    def place(name: str, x: Tensor) -> Tensor:
        return torch.tensor(found.setdefault(id(x), (len(found), x, dims[name]))[0], device="cpu")

    places = {name: map_tensors(partial(place, name), value) for name, value in outputs.items()}
    return Form(type(outputs), places, [dim for _, _, dim in found.values()]), [x for _, x, _ in found.values()]


def stretches_of(tensors: Sequence[Tensor], form: Form, parts: Parts, piece: Sequence[int]) -> Iterator[Stretch]:
    """Cut a piece's outputs wherever it skips parts. Such a piece's outputs have rows in proportion to its patches."""
    runs = list(runs_of(piece))
    sizes, total = [parts.patches_in(run) for run in runs], parts.patches_in(piece)
    cut = [
        [x] * len(runs)
        if dim is None or len(runs) == 1
        else x.split([x.shape[dim] * size // total for size in sizes], dim)
        for x, dim in zip(tensors, form.dims, strict=True)
    ]
    return (Stretch(run[0], each) for run, *each in zip(runs, *cut, strict=True))


def joined(stretches: Iterable[Stretch], form: Form) -> Any:
    ordered = [each.tensors for each in sorted(stretches, key=lambda each: each.first)]
    return form.filled(
        [each[0] if dim is None else torch.cat(each, dim) for dim, *each in zip(form.dims, *ordered, strict=True)]
    )


class Filling:
    """Outputs of a known size that pieces are written into in turn, so that none is held twice."""

    def __init__(self, first: Sequence[Tensor], form: Form, patches: int, total: int) -> None:
        """`first` are the outputs for `patches` of the input's `total`."""
        self._form, self._filled = form, [0] * len(first)
        self._wholes = [
            x if dim is None else x.new_empty(*x.shape[:dim], x.shape[dim] * total // patches, *x.shape[dim + 1 :])
            for x, dim in zip(first, form.dims, strict=True)
        ]

    def add(self, tensors: Sequence[Tensor]) -> None:
        for index, (x, dim) in enumerate(zip(tensors, self._form.dims, strict=True)):
            if dim is not None:
                self._wholes[index].narrow(dim, self._filled[index], x.shape[dim]).copy_(x)
                self._filled[index] += x.shape[dim]

    def outputs(self) -> Any:
        for whole, dim, filled in zip(self._wholes, self._form.dims, self._filled, strict=True):
            if dim is not None and filled != whole.shape[dim]:
                raise RuntimeError(
                    f"the pieces gave {filled} rows of an output, where {whole.shape[dim]} were expected"
                )
        return self._form.filled(self._wholes)
