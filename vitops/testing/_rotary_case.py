"""A conformance case of the rotary ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vitops.testing import _oracle as oracle
from vitops.testing._case import Case, Device, Tensors, normal


@dataclass(frozen=True)
class RotaryCase(Case):
    """A call of `rotary`, or of `rotary_qk` if it has `k_heads`."""

    tokens: int = 37
    batch: tuple[int, ...] = ()
    table_batch: tuple[int, ...] = ()

    @property
    def op(self) -> str:
        return "rotary_qk" if self.k_heads else "rotary"

    def _values(self, dtype: torch.dtype, device: Device) -> Tensors:
        generator = self._generator("values")
        heads = {"q": self.heads, "k": self.k_heads} if self.k_heads else {"x": self.heads}
        values = {name: normal(generator, (*self.batch, self.tokens, n, self.head_size)) for name, n in heads.items()}
        return self._finished(values, (*self.table_batch, self.tokens), dtype, device)

    def _arguments(self, inputs: Tensors) -> tuple[Any, ...]:
        return *inputs.values(), self.interleaved

    def _output_names(self) -> Sequence[str]:
        return ("rotated q", "rotated k") if self.k_heads else ("rotated x",)

    def _oracle(self, inputs: Tensors) -> Tensors:
        *xs, cos, sin = inputs.values()
        return dict(zip(self._output_names(), [oracle.rotary(x, cos, sin, self.interleaved) for x in xs], strict=True))
