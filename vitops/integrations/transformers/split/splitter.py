"""Run one pass of a tower in pieces."""

from collections.abc import Sequence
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
from vitops.integrations.transformers.split.accounts import account_of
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
        return ", ".join(filter(None, (size, across, where)))

    @property
    def is_asked(self) -> bool:
        return self.max_patches is not None or self.group is not None

    def __call__(self, call: Pass, *, is_unnoticed: bool = False) -> Any:
        """A caller that has found the pass unnoticed says so, which saves a second walk over the tower."""
        # NCCL sends objects from the current device, which a program need not have set.
        with torch.accelerator.device_index(_index_of_device(call) if self.is_asked else None):
            return self._run(call, is_unnoticed)

    def _run(self, call: Pass, is_unnoticed: bool) -> Any:
        if self.group is not None:
            ranks.require_one_input(account_of(call, self.layout, self.rules), self.group)
            if sharding.is_sharded_by_head(call.tower, is_running=True):
                raise ValueError(f"vitops cannot split {type(call.tower).__name__}, because {obstacles.BY_HEAD}")
        lockstep = sharding.lockstep_groups(call.tower) if self.is_asked else []
        as_dict = call if _wants_a_dict(call) else replace(call, keywords=call.keywords | {"return_dict": True})
        parts, pieces = self._pieces(as_dict, is_unnoticed)
        spare = sharding.most_pieces(max(len(pieces), 1), lockstep) - len(pieces)
        if parts is None:
            return _tied(self.layout.forward(call), [self._idle(call) for _ in range(spare - 1)])
        if self.group is None:
            outputs = _tied(self._in_turn(as_dict, parts, pieces), [self._idle(as_dict) for _ in range(spare)])
        else:
            outputs = self._on_ranks(as_dict, parts, pieces, spare, is_in_lockstep=bool(lockstep))
        return outputs if as_dict is call else outputs.to_tuple()

    def _pieces(self, call: Pass, is_unnoticed: bool) -> tuple[Parts | None, list[list[int]]]:
        """The input's parts and this rank's pieces of them, or None if the input runs whole."""
        images = self.layout.images(call.tower, call.pixels, call.keywords, call.patch_shape)
        if images is None:
            return self._whole(f"its pixels and {' and '.join(self.layout.names)} do not show where to cut")
        if not images.sizes or not are_whole(images, call.keywords, self.layout.names):
            return None, []
        parts = Parts(images, call.keywords, self.layout.names, by_frame=self.rules.by_frame)
        patches, limit = [part.patches for part in parts.all], self.max_patches
        own: Sequence[int] = range(len(patches))
        if self.group is not None:
            costs = list(map(self.rules.cost_of, self.layout.real_patches(call.keywords) or patches))
            own = balancing.shares(costs, dist.get_world_size(self.group))[dist.get_rank(self.group)]
        may_gain = limit is None and parts.patches_in(own) > 2 * auto_limit()
        if may_gain and (is_unnoticed or obstacles.is_unnoticed(call)):
            limit = auto_limit()
        pieces = balancing.pieces_of(own, patches, limit, may_skip=self.rules.is_proportional)
        if self.group is None and len(pieces) == 1:
            return None, []
        if cause := obstacles.why_whole(call, self.layout.names):
            return self._whole(cause)
        if self.is_asked and obstacles.has_a_users_hook(call.tower):
            self.notices.give("a hook inside the tower sees one piece at a time", "the tower is split")
        return parts, pieces

    def _whole(self, cause: str) -> tuple[None, list[list[int]]]:
        if self.is_asked:
            self.notices.give("the tower runs on its whole input", cause)
        return None, []

    def _outputs(self, call: Pass, parts: Parts, piece: Sequence[int]) -> tuple[Form, list[Tensor]]:
        pixels, keywords = parts.piece(piece)
        return taken_apart(self.layout.forward(replace(call, pixels=pixels, keywords=keywords)), self.rules.dims)

    def _idle(self, call: Pass) -> Any:
        """The outputs for a tiny image. Such a pass joins FSDP's collectives, and gives each weight a gradient."""
        pixels, *others = self.layout.inputs(call.tower, [(1, 2, 2)])
        # The other ranks reduce the gradient of their pixels' makers too, so this one must have one.
        pixels = pixels.to(call.pixels) + call.pixels[:0].sum().to(call.pixels.dtype)
        keywords = {name: value for name, value in call.keywords.items() if not isinstance(value, Tensor)}
        keywords |= dict(zip(self.layout.names, others, strict=True))
        return self.layout.forward(replace(call, pixels=pixels, keywords=keywords))

    def _in_turn(self, call: Pass, parts: Parts, pieces: list[list[int]]) -> Any:
        filling, stretches = None, []
        for piece in pieces:
            form, tensors = self._outputs(call, parts, piece)
            if piece is pieces[0] and self.rules.is_proportional and not any(x.requires_grad for x in tensors):
                filling = Filling(tensors, form, parts.patches_in(piece), sum(part.patches for part in parts.all))
            filling.add(tensors) if filling else stretches.append(Stretch(piece[0], tensors))
            del tensors  # The next piece can then have their memory.
        return filling.outputs() if filling else joined(stretches, form)

    def _on_ranks(self, call: Pass, parts: Parts, pieces: list[list[int]], spare: int, *, is_in_lockstep: bool) -> Any:
        own: list[Stretch] = []
        idle: list[Tensor] = []
        try:
            for piece in pieces:
                form, tensors = self._outputs(call, parts, piece)
                own += stretches_of(tensors, form, parts, piece)
            for _ in range(spare):
                form, tensors = taken_apart(self._idle(call), self.rules.dims)
                idle += tensors
        except Exception as error:
            if not is_in_lockstep:  # FSDP's ranks wait in a collective of another shape, which ours would corrupt.
                ranks.tell_of_failure(first_line(error), self.group)
            raise
        return joined(ranks.gathered(own, idle, self.group), form)


def _index_of_device(call: Pass) -> int | None:
    """Offloaded weights lie on the CPU, and then the pixels tell."""
    return next((x.device.index for x in (next(call.tower.parameters()), call.pixels) if not x.is_cpu), None)


def auto_limit() -> int:
    return PATCHES_ON_A_CPU * torch.get_num_threads()


def _wants_a_dict(call: Pass) -> bool:
    wanted = call.keywords.get("return_dict")
    return is_set(getattr(call.tower.config, "return_dict", True) if wanted is None else wanted)


def _tied(outputs: Any, idle: Sequence[Any]) -> Any:
    """`outputs`, such that a backward pass through any of them also goes through its like in each of `idle`."""
    if not idle or not torch.is_grad_enabled():
        return outputs
    others = [iter(tensors_of(each)) for each in idle]

    def tied(x: Tensor) -> Tensor:
        return sum((next(each).flatten()[:0].sum() for each in others), start=x)

    return map_tensors(tied, outputs)
