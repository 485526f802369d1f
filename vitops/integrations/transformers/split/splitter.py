"""Run one pass of a tower in pieces."""

import hashlib
import reprlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitops.integrations.arguments import is_set, map_tensors, tensors_of
from vitops.integrations.notices import Notices, first_line
from vitops.integrations.transformers.layouts.layout import Layout, Pass
from vitops.integrations.transformers.split import balancing, obstacles, ranks, sharding
from vitops.integrations.transformers.split.joining import Filling, Form, Stretch, joined, stretches_of, taken_apart
from vitops.integrations.transformers.split.parts import Parts, are_whole
from vitops.integrations.transformers.split.rules import Rules

# For each thread. The intermediate results of a piece this large stay near the cache, and need no fresh pages.
PATCHES_ON_A_CPU = 2048


@dataclass(frozen=True)
class Splitter:
    """With neither setting, it cuts only where nothing could tell."""

    layout: Layout
    rules: Rules
    notices: Notices
    max_patches: int | None = None
    group: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process group cannot be saved. Without it every rank computes the whole, to the same result."""
        return Splitter, (self.layout, self.rules, self.notices, self.max_patches)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Splitter":
        return replace(self, notices=deepcopy(self.notices, memo))

    def __str__(self) -> str:
        size = f"pieces of up to {self.max_patches:,} patches" if self.max_patches else ""
        across = "" if self.group is None else f"across {dist.get_world_size(self.group)} ranks"
        where = "between images and frames" if self.rules.by_frame else "between images"
        return ", ".join(filter(None, (size, across, where))) if size or across else f"large inputs on a CPU, {where}"

    def __call__(self, call: Pass) -> Any:
        is_asked = self.max_patches is not None or self.group is not None
        if not is_asked and not (call.pixels.is_cpu and not torch.is_grad_enabled()):
            return self.layout.forward(call)
        if self.group is not None:
            ranks.require_one_input(self._account(call), self.group)
            if sharding.is_sharded_by_head(call.tower):
                raise ValueError(f"vitops cannot split {type(call.tower).__name__}, because {obstacles.BY_HEAD}")
        lockstep = sharding.lockstep_groups(call.tower) if is_asked else []
        parts, pieces = self._pieces(call, is_asked)
        count = sharding.most_pieces(max(len(pieces), 1), lockstep)
        if parts is None:
            whole, *idle = (self.layout.forward(call) for _ in range(count))
            return _tied(whole, idle)
        outputs = (
            self._in_turn(call, parts, pieces, count)
            if self.group is None
            else self._on_ranks(call, parts, pieces, count)
        )
        return outputs if _wants_a_dict(call) else outputs.to_tuple()

    def _pieces(self, call: Pass, is_asked: bool) -> tuple[Parts | None, list[list[int]]]:
        """The input's parts and this rank's pieces of them, or None if the input runs whole."""
        images = self.layout.images(call.tower, call.pixels, call.keywords, call.patch_shape)
        if images is None or not are_whole(images, call.keywords, self.layout.names):
            return None, []
        parts = Parts(images, call.keywords, self.layout.names, by_frame=self.rules.by_frame)
        patches, limit = [part.patches for part in parts.all], self.max_patches
        own: Sequence[int] = range(len(patches))
        if self.group is not None:
            costs = list(map(self.rules.cost_of, parts.all))
            own = balancing.shares(costs, dist.get_world_size(self.group))[dist.get_rank(self.group)]
        if limit is None and parts.patches_in(own) > 2 * (size := PATCHES_ON_A_CPU * torch.get_num_threads()):
            limit = size if obstacles.is_unnoticed(call) else None
        pieces = balancing.pieces_of(own, patches, limit, may_skip=self.rules.is_proportional)
        if not patches or (self.group is None and len(pieces) == 1):
            return None, []
        if cause := obstacles.why_whole(call, self.layout.names):
            if is_asked:
                self.notices.give("the tower runs on its whole input", cause)
            return None, []
        return parts, pieces

    def _outputs(self, call: Pass, parts: Parts, piece: Sequence[int]) -> tuple[Form, list[Tensor]]:
        pixels, keywords = parts.piece(piece)
        keywords = keywords if _wants_a_dict(call) else keywords | {"return_dict": True}
        return taken_apart(self.layout.forward(replace(call, pixels=pixels, keywords=keywords)), self.rules.dims)

    def _idle(self, call: Pass, parts: Parts, count: int) -> Iterator[tuple[Form, list[Tensor]]]:
        """Passes whose outputs are not wanted. They join FSDP's collectives, and give each weight a gradient."""
        smallest = min(range(len(parts.all)), key=lambda index: parts.all[index].patches)
        for _ in range(count):
            form, tensors = self._outputs(call, parts, [smallest])
            yield form, [x.flatten()[:0] if x.requires_grad else x.new_empty(0) for x in tensors]

    def _in_turn(self, call: Pass, parts: Parts, pieces: list[list[int]], count: int) -> Any:
        filling, stretches = None, []
        for piece in pieces:
            form, tensors = self._outputs(call, parts, piece)
            if piece is pieces[0] and self.rules.is_proportional and not any(x.requires_grad for x in tensors):
                filling = Filling(tensors, form, parts.patches_in(piece), sum(part.patches for part in parts.all))
            filling.add(tensors) if filling else stretches.append(Stretch(piece[0], tensors))
            del tensors  # The next piece can then have their memory.
        outputs = filling.outputs() if filling else joined(stretches, form)
        return _tied(outputs, [form.filled(tensors) for form, tensors in self._idle(call, parts, count - len(pieces))])

    def _on_ranks(self, call: Pass, parts: Parts, pieces: list[list[int]], count: int) -> Any:
        own: list[Stretch] = []
        idle: list[Tensor] = []
        try:
            for piece in pieces:
                form, tensors = self._outputs(call, parts, piece)
                own += stretches_of(tensors, form, parts, piece)
            for form, tensors in self._idle(call, parts, count - len(pieces)):  # noqa: B007
                idle += tensors
        except Exception as error:
            ranks.tell_of_failure(first_line(error), self.group)
            raise
        return joined(ranks.gathered(own, idle, self.group), form)

    def _account(self, call: Pass) -> dict[str, str]:
        """All that the ranks must agree on, short of the pixels' values."""
        given = {name: _spelled(value) for name, value in call.keywords.items() if value is not None}
        weights = str(torch.is_grad_enabled() and any(each.requires_grad for each in call.tower.parameters()))
        return given | {
            "the pixels' shape": str(list(call.pixels.shape)),
            "whether weights train": weights,
            "whether the pixels train": str(torch.is_grad_enabled() and call.pixels.requires_grad),
            "why it must run whole": str(obstacles.why_whole(call, self.layout.names)),
            "the cost of a part": f"{self.rules.cost_of_a_patch} and {self.rules.cost_of_a_pair}",
        }


def _wants_a_dict(call: Pass) -> bool:
    wanted = call.keywords.get("return_dict")
    return is_set(getattr(call.tower.config, "return_dict", True) if wanted is None else wanted)


def _spelled(value: Any) -> str:
    if not isinstance(value, Tensor | list | tuple | bool | int | float | str):
        return type(value).__name__
    values = value.tolist() if isinstance(value, Tensor) else value
    short, full = reprlib.repr(values), repr(values)
    return short if short == full else f"{short} (hash {hashlib.sha256(full.encode()).hexdigest()[:16]})"


def _tied(outputs: Any, idle: Sequence[Any]) -> Any:
    """`outputs`, such that a backward pass through any of them also goes through its like in each of `idle`."""
    if not idle or not torch.is_grad_enabled():
        return outputs
    others = [iter(tensors_of(each)) for each in idle]

    def tied(x: Tensor) -> Tensor:
        return sum((next(each).flatten()[:0].sum() for each in others), start=x)

    return map_tensors(tied, outputs)
