"""A conformance case: its inputs, and how a backend's results are judged."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from math import inf, nan
from typing import Any, Literal

import torch
from torch import Tensor

from vitops.kernels.registry import use_backend
from vitops.testing import oracle
from vitops.testing.accuracy import assert_accurate
from vitops.testing.layouts import Layout, lay_out

Device = torch.device | str
Tensors = dict[str, Tensor]

# SDPA returns no lse, so the oracle's is a float32 formula. For half-precision inputs, the lse of the
# kernel underneath SDPA is off by up to this much on these cases (torch 2.14, CPU).
_HALF_PRECISION_LSE_ERROR = 6e-5


@dataclass(frozen=True)
class Case(ABC):
    name: str
    _: KW_ONLY
    heads: int = 2
    k_heads: int | None = None
    head_size: int = 16
    layout: Layout = "contiguous"
    grad_layout: Layout = "contiguous"
    pairs: int | None = None  # columns of the rotary tables
    interleaved: bool = False
    table_dtype: torch.dtype | None = None  # float32 by default; float64 beside float64
    large: bool = False  # too slow for an interpreter or an emulator

    @property
    @abstractmethod
    def op(self) -> str:
        """The op's name in `torch.ops.vitops`."""

    def check(self, backend: str | None, dtype: torch.dtype, device: Device = "cpu", *, backward: bool = False) -> None:
        """Raise `AssertionError` unless `backend`, or the default for None, meets the contract on this case.

        Without `backward` the outputs are judged; with it, the gradients. If the backend declines, the
        `RuntimeError` of `use_backend` passes through.
        """
        values = self._values(dtype, device)
        inputs = self._given(values)
        before = {name: x.clone() for name, x in inputs.items()}
        upstream = self._upstream(values) if backward else None
        with use_backend(backend) if backend else nullcontext(), _uninitialised_memory_as_nan():
            results = _evaluate(self._run, inputs, upstream and self._given_upstream(upstream))
        for name, x in inputs.items():
            if not torch.allclose(x, before[name], rtol=0, atol=0, equal_nan=True):
                raise AssertionError(f"{name} was written to")
        pytorch = _evaluate(self._oracle, values, upstream)
        exact = _evaluate(self._oracle, _in_float64(values), upstream and _in_float64(upstream))
        storages = {x.untyped_storage().data_ptr() for x in inputs.values()}
        for name, result in results.items():
            if not result.is_contiguous() or (result.numel() and result.untyped_storage().data_ptr() in storages):
                raise AssertionError(f"{name} is not a fresh, contiguous tensor")
            self._judge(name, result, exact[name], pytorch[name], dtype)

    def arguments(self, dtype: torch.dtype, device: Device = "cpu") -> tuple[Any, ...]:
        """The op's arguments, by position, with no NaN among them."""
        return self._arguments(self._laid_out(self._values(dtype, device)))

    @abstractmethod
    def _values(self, dtype: torch.dtype, device: Device) -> Tensors:
        """The differentiable inputs: finite and contiguous."""

    @abstractmethod
    def _arguments(self, inputs: Tensors) -> tuple[Any, ...]: ...

    @abstractmethod
    def _oracle(self, inputs: Tensors) -> Tensors: ...

    @abstractmethod
    def _output_names(self) -> Sequence[str]: ...

    def _run(self, inputs: Tensors) -> Tensors:
        outputs = getattr(torch.ops.vitops, self.op)(*self._arguments(inputs))
        return dict(zip(self._output_names(), outputs if isinstance(outputs, tuple) else [outputs], strict=True))

    def _upstream(self, values: Tensors) -> Tensors:
        generator = self._generator("upstream")
        upstream = {name: _normal(generator, x.shape).to(x) for name, x in self._oracle(values).items()}
        if self.grad_layout == "expanded":
            return {name: lay_out([x], "expanded")[0].contiguous() for name, x in upstream.items()}
        return upstream

    def _given(self, values: Tensors) -> Tensors:
        return self._laid_out(values)

    def _given_upstream(self, upstream: Tensors) -> Tensors:
        return {name: lay_out([x], self.grad_layout)[0] for name, x in upstream.items()}

    def _judge(self, name: str, result: Tensor, exact: Tensor, pytorch: Tensor, dtype: torch.dtype) -> None:
        assert_accurate(name, result, exact, pytorch)

    def _laid_out(self, values: Tensors) -> Tensors:
        inputs = dict(values)
        names = [name for name in values if name not in ("cos", "sin") and (name != "q" or self.layout != "expanded")]
        inputs.update(zip(names, lay_out([values[name] for name in names], self.layout), strict=True))
        if "cos" in values and self.layout not in ("packed", "expanded"):
            inputs["cos"], inputs["sin"] = lay_out([values["cos"], values["sin"]], self.layout)
        return inputs

    def _finished(self, values: Tensors, table_rows: Sequence[int], dtype: torch.dtype, device: Device) -> Tensors:
        """`values` in `dtype` on `device`, followed by the tables if the case has any."""
        values = {name: x.to(device, dtype) for name, x in values.items()}
        if self.layout == "expanded":
            values = {name: x.contiguous() for name, x in self._laid_out(values).items()}
        if self.pairs is not None:
            angles = 3 * _normal(self._generator("tables"), (*table_rows, self.pairs))
            table_dtype = self.table_dtype or torch.promote_types(dtype, torch.float32)
            values |= {"cos": angles.cos().to(device, table_dtype), "sin": angles.sin().to(device, table_dtype)}
        return values

    def _generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self.name} {purpose}".encode()))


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
        values = {name: _normal(generator, (*self.batch, self.tokens, n, self.head_size)) for name, n in heads.items()}
        return self._finished(values, (*self.table_batch, self.tokens), dtype, device)

    def _arguments(self, inputs: Tensors) -> tuple[Any, ...]:
        return *inputs.values(), self.interleaved

    def _output_names(self) -> Sequence[str]:
        return ("rotated q", "rotated k") if self.k_heads else ("rotated x",)

    def _oracle(self, inputs: Tensors) -> Tensors:
        *xs, cos, sin = inputs.values()
        return dict(zip(self._output_names(), [oracle.rotary(x, cos, sin, self.interleaved) for x in xs], strict=True))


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
    lse_grad: bool = False

    @property
    def op(self) -> str:
        return "varlen_attention" if self.pairs is None else "rotary_attention"

    @property
    def _key_lengths(self) -> tuple[int, ...]:
        return self.lengths if self.k_lengths is None else self.k_lengths

    def _values(self, dtype: torch.dtype, device: Device) -> Tensors:
        generator = self._generator("values")
        tokens, keys, k_heads = sum(self.lengths) + self.tail, sum(self._key_lengths) + self.tail, self.k_heads
        q = _normal(generator, (tokens, self.heads, self.head_size))
        k = _normal(generator, (keys, k_heads or self.heads, self.head_size))
        v = _normal(generator, (keys, k_heads or self.heads, self.v_size or self.head_size))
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
        options = self.max_seqlen, self.scale, self.causal, self.window
        after_offsets = k_offsets if self.pairs is None else self.interleaved
        return *inputs.values(), self._offsets(self.lengths, device), after_offsets, *options

    def _output_names(self) -> Sequence[str]:
        return "out", "lse"

    def _oracle(self, inputs: Tensors) -> Tensors:
        q, k, v, *tables = inputs.values()
        if tables:
            q, k = (oracle.rotary(x, tables[0], tables[1], self.interleaved) for x in (q, k))
        out, lse = oracle.attention(q, k, v, self.lengths, self._key_lengths, self.scale, self.causal, self.window)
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
            _by_token(name, x)[torch.logical_or(*self._rows(name))] = nan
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
        result, exact, pytorch = (x[~in_nan_segment] for x in (result, exact, pytorch))
        known_error = _HALF_PRECISION_LSE_ERROR if name == "lse" and dtype.itemsize == 2 else 0
        assert_accurate(name, result, exact, pytorch, known_error)


def _by_token(name: str, x: Tensor) -> Tensor:
    return x.T if name == "lse" else x


def _normal(generator: torch.Generator, shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _in_float64(tensors: Tensors) -> Tensors:
    return {name: x.cpu().double() for name, x in tensors.items()}


def _evaluate(function: Callable[[Tensors], Tensors], inputs: Tensors, upstream: Tensors | None) -> Tensors:
    """The outputs of `function`, or the gradients of its inputs if the outputs' gradients are given."""
    if upstream is None:
        return function(inputs)
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    with torch.enable_grad():
        outputs = function(leaves)
    names = [name for name in upstream if outputs[name].requires_grad]
    grads = torch.autograd.grad(
        [outputs[name] for name in names], list(leaves.values()), [upstream[name] for name in names],
        materialize_grads=True,
    ) if names else [x.new_zeros(x.shape) for x in leaves.values()]  # fmt: skip
    return {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


@contextmanager
def _uninitialised_memory_as_nan() -> Iterator[None]:
    """In deterministic mode `torch.empty` fills with NaN, so an output that a kernel skips shows."""
    enabled, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
