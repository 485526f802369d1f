"""Conformance cases for what a backend keeps from one call to the next."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import torch

from vitops.kernels.choice.registry import forcing
from vitops.testing._attention_case import AttentionCase
from vitops.testing._case import Device, Tensors, evaluate

_LAYOUTS_A_ROUND = 500
# A cache with a bound is no fault, so it gets some rounds in which to fill.
_ROUNDS = 6


@dataclass(frozen=True, kw_only=True)
class ReplayCase(AttentionCase):
    """The call follows one on the very same tensors, whose offsets held other values."""

    earlier_lengths: tuple[int, ...]

    def _results(self, inputs: Tensors, upstream: Tensors | None) -> Tensors:
        device, rest = inputs["q"].device, self._arguments(inputs)[len(inputs) :]
        for lengths in (self.earlier_lengths, self.lengths):
            # Through `data` the version counter stays as it was, as it does when a captured graph writes.
            rest[0].data.copy_(self._offsets(lengths, device))
            results = evaluate(lambda given: self._call((*given.values(), *rest)), inputs, upstream)
        return results


@dataclass(frozen=True)
class RetentionCase(AttentionCase):
    """The call follows 1,000 or more with layouts that all differ, over which retained memory must level off."""

    def check(self, backend: str | None, dtype: torch.dtype, device: Device = "cpu", *, backward: bool = False) -> None:
        values, layouts = self._values(dtype, device), self._layouts()
        held: list[dict[str, float]] = []
        for _ in range(_ROUNDS):
            with forcing(backend):
                for lengths in islice(layouts, _LAYOUTS_A_ROUND):
                    self._run_layout(values, lengths, backward)
            gc.collect()
            held.append(self._held(torch.device(device)))
            if len(held) > 1:
                growth = {unit: (held[-1][unit] - held[-2][unit]) / _LAYOUTS_A_ROUND for unit in held[-1]}
                if max(growth.values()) < 1:
                    return super().check(backend, dtype, device, backward=backward)
        unit = max(growth, key=growth.__getitem__)
        raise AssertionError(
            f"after {_ROUNDS * _LAYOUTS_A_ROUND:,} layouts, each new one still leaves {growth[unit]:.1f} {unit} behind"
        )

    def _held(self, device: torch.device) -> dict[str, float]:
        """In units of which a layout must leave less than one."""
        held: dict[str, float] = {"Python objects": sys.getallocatedblocks()}
        allocated = getattr(torch.get_device_module(device), "memory_allocated", None)
        return held | ({"512-byte blocks on the device": allocated(device) / 512} if allocated else {})

    def _layouts(self) -> Iterator[tuple[int, int]]:
        """Pairs of lengths that fit the case's tokens. The stride is prime, so long and short ones mix."""
        side = sum(self.lengths) // 2
        for index in count():
            first, second = divmod(index * 7919 % side**2, side)
            yield first + 1, second + 1

    def _run_layout(self, values: Tensors, lengths: tuple[int, ...], backward: bool) -> None:
        inputs = {name: x[: sum(lengths)] for name, x in values.items()}
        rest = self._offsets(lengths, inputs["q"].device), *self._arguments(inputs)[len(inputs) + 1 :]
        upstream = {"out": inputs["v"]} if backward else None
        evaluate(lambda given: self._call((*given.values(), *rest)), inputs, upstream)
