"""A conformance case of the attention ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf, nan
from typing import Any, Literal

import torch
from torch import Tensor

from vitops.testing import _oracle as oracle
from vitops.testing._accuracy import assert_accurate
from vitops.testing._case import Case, Device, Tensors, normal

# SDPA returns no lse, so the oracle's is a float32 formula. For half-precision inputs, the lse of the
# kernel underneath SDPA is off by up to this much on these cases (torch 2.14, CPU).
_HALF_PRECISION_LSE_ERROR = 6e-5


@dataclass(frozen=True)
class AttentionCase(Case):
    """A call of `varlen_attention`, or of `rotary_attention` if it has `pairs`.

    Every row that the contract says is not read holds NaN, in the inputs and in the output's gradient.
    """

    lengths: tuple[int, ...]
    k_lengths: tuple[int, ...] | None = None
    tail: int = 0  # rows past the last offset
    v_size: int | None = None
    scale: float | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    max_seqlen: int | None = None
    offsets: Literal["int32", "int64", "strided", "host"] = "int32"
    values: Literal["normal", "outliers", "forty", "rising"] = "normal"
    nan_segment: int | None = None  # holds NaN, which must reach no other segment
    nan_only_in: Literal["q", "k"] | None = None  # of that segment's inputs; it must then show in the output
    lse_grad: bool = False
    softcap: float | None = None
    slopes: Literal["by head", "by segment"] | None = None

    @property
    def op(self) -> str:
        return "varlen_attention" if self.pairs is None else "rotary_attention"

    @property
    def _key_lengths(self) -> tuple[int, ...]:
        return self.lengths if self.k_lengths is None else self.k_lengths

    @property
    def features(self) -> frozenset[str]:
        return frozenset(name for name, used in (("softcap", self.softcap), ("alibi_slopes", self.slopes)) if used)

    def _slopes(self, device: Device) -> Tensor | None:
        if self.slopes is None:
            return None
        shape = (self.heads,) if self.slopes == "by head" else (len(self.lengths), self.heads)
        return (normal(self._generator("slopes"), (*shape, 2)).abs() / 8).to(device, torch.float32)[..., 0]

    def _values(self, dtype: torch.dtype, device: Device) -> Tensors:
        generator = self._generator("values")
        tokens, keys, k_heads = sum(self.lengths) + self.tail, sum(self._key_lengths) + self.tail, self.k_heads
        q = normal(generator, (tokens, self.heads, self.head_size))
        k = normal(generator, (keys, k_heads or self.heads, self.head_size))
        v = normal(generator, (keys, k_heads or self.heads, self.v_size or self.head_size))
        if self.values == "outliers":  # as trained weights give: a few huge channels, a few huge tokens
            q[..., 3], k[..., 3] = q[..., 3] * 6 + 10, k[..., 3] * 4 + 25
            v[::17] *= 50
        elif self.values == "forty":  # q . k overflows float16
            q, k = torch.full_like(q, 40), torch.full_like(k, 40)
        elif self.values == "rising":  # the running maximum keeps growing
            q[..., 0], k[..., 0] = 4, torch.arange(keys, device="cpu").unsqueeze(1) / 4
        return self._finished({"q": q, "k": k, "v": v}, (tokens,), dtype, device)

    def _offsets(self, lengths: tuple[int, ...], device: Device) -> Tensor:
        dtype = torch.int32 if self.offsets == "int32" else torch.int64
        offsets = torch.tensor(
            [0, *accumulate(lengths)], dtype=dtype, device="cpu" if self.offsets == "host" else device
        )
        return offsets.repeat_interleave(2)[::2] if self.offsets == "strided" else offsets

    def _arguments(self, inputs: Tensors) -> tuple[Any, ...]:
        device = inputs["q"].device
        k_offsets = None if self.k_lengths is None else self._offsets(self.k_lengths, device)
        options = self.max_seqlen, self.scale, self.causal, self.window, self.softcap, self._slopes(device)
        after_offsets = k_offsets if self.pairs is None else self.interleaved
        return *inputs.values(), self._offsets(self.lengths, device), after_offsets, *options

    def _output_names(self) -> Sequence[str]:
        return "out", "lse"

    def _oracle(self, inputs: Tensors) -> Tensors:
        q, k, v, *tables = inputs.values()
        if tables:
            q, k = (oracle.rotary(x, tables[0], tables[1], self.interleaved) for x in (q, k))
        options = self.lengths, self._key_lengths, self.scale, self.causal, self.window
        out, lse = oracle.attention(q, k, v, *options, softcap=self.softcap, slopes=self._slopes(q.device))
        return {"out": out, "lse": lse}

    def _upstream(self, values: Tensors) -> Tensors:
        return {name: x for name, x in super()._upstream(values).items() if name == "out" or self.lse_grad}

    def _rows(self, name: str) -> tuple[Tensor, Tensor]:
        """For the tensor `name`: its rows that must not be read, and its rows in the NaN segment."""
        is_key = name.removeprefix("grad_") in ("k", "v")
        lengths = self._key_lengths if is_key else self.lengths
        segment = torch.repeat_interleave(torch.tensor([*lengths, self.tail], device="cpu"))
        unread = segment == len(lengths)
        if not is_key and self.k_lengths is not None:
            for end, q_length, k_length in zip(accumulate(lengths), lengths, self.k_lengths, strict=True):
                unread[end - q_length : end] = ~oracle.visible(q_length, k_length, self.causal, self.window).any(1)
        return unread, segment == self.nan_segment if self.nan_segment is not None else torch.zeros_like(unread)

    def _poisoned(self, tensors: Tensors) -> Tensors:
        poisoned = {name: x.clone() for name, x in tensors.items()}
        for name, x in poisoned.items():
            unread, in_nan_segment = self._rows(name)
            _by_token(name, x)[unread | in_nan_segment if self.nan_only_in in (None, name) else unread] = nan
        return poisoned

    def _given(self, values: Tensors) -> Tensors:
        return super()._given(self._poisoned(values))

    def _given_upstream(self, upstream: Tensors) -> Tensors:
        return super()._given_upstream(self._poisoned(upstream))

    def _judge(self, name: str, result: Tensor, exact: Tensor, pytorch: Tensor, dtype: torch.dtype) -> None:
        unread, in_nan_segment = self._rows(name)
        result, exact, pytorch = (_by_token(name, x) for x in (result, exact, pytorch))
        blank = -inf if name == "lse" else 0
        if not (result[unread] == blank).all():
            raise AssertionError(f"{name} is not {blank} on rows past the last offset and rows that see no key")
        if name == "out" and self.nan_only_in and not result[in_nan_segment].isnan().all():
            raise AssertionError(f"out hides a NaN in {self.nan_only_in}")
        result, exact, pytorch = (x[~in_nan_segment] for x in (result, exact, pytorch))
        known_error = _HALF_PRECISION_LSE_ERROR if name == "lse" and dtype.itemsize == 2 else 0
        assert_accurate(name, result, exact, pytorch, known_error)


def _by_token(name: str, x: Tensor) -> Tensor:
    return x.T if name == "lse" else x
