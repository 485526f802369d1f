"""A conformance case of `grid_bias_attention`."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from vitops.testing import _oracle as oracle
from vitops.testing._attention_case import AttentionCase
from vitops.testing._case import Device, Tensors, normal


@dataclass(frozen=True)
class GridBiasCase(AttentionCase):
    grid: tuple[int, int] = (8, 9)  # These are the rows and the columns.
    hides: bool = False  # The tables hold -inf, and some queries see no key.

    @property
    def op(self) -> str:
        return "grid_bias_attention"

    @property
    def features(self) -> frozenset[str]:
        return frozenset({"grid_bias"})

    def _values(self, dtype: torch.dtype, device: Device) -> Tensors:
        values, generator = super()._values(dtype, device), self._generator("bias")
        rows, columns = (2 * normal(generator, (*values["q"].shape[:2], size)) for size in self.grid)
        if self.hides:
            rows, columns = (table.masked_fill(normal(generator, table.shape) > 0.5, -inf) for table in (rows, columns))
            rows[1::7], columns[3::7, 0], rows[5::7, :, :-1] = -inf, -inf, -inf
        return values | self._finished({"row_bias": rows, "column_bias": columns}, (), dtype, device)

    def _arguments(self, inputs: Tensors) -> tuple[Any, ...]:
        return *inputs.values(), self._offsets(self.lengths, inputs["q"].device), self.scale

    def _oracle(self, inputs: Tensors) -> Tensors:
        q, k, v, rows, columns = inputs.values()
        out, lse = oracle.attention(q, k, v, self.lengths, self.lengths, self.scale, tables=(rows, columns))
        return {"out": out, "lse": lse}

    def _judge(self, name: str, result: Tensor, exact: Tensor, pytorch: Tensor, dtype: torch.dtype) -> None:
        if self.hides and name in ("out", "grad_row_bias", "grad_column_bias"):
            table = self._values(dtype, "cpu").get(name.removeprefix("grad_"))
            hidden = exact == 0 if table is None else table == -inf
            hidden[self._rows(name)[1]] = False  # These rows have been given NaN.
            if result.cpu()[hidden].any():
                raise AssertionError(f"{name} is not 0 where -inf hides the keys")
        super()._judge(name, result, exact, pytorch, dtype)
