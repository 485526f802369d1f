"""A conformance case: its inputs, and how a backend's results are judged."""

import reprlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from vitops.kernels.choice.registry import BackendDeclinedError, find, forcing
from vitops.ops.sharding import schemas
from vitops.testing._accuracy import assert_accurate
from vitops.testing._layouts import SHARING, Layout, lay_out

Device = torch.device | str
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Case(ABC):
    """Only `name` and `check` are public."""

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
    default_dtype: torch.dtype | None = None  # while the op runs
    inference_mode: bool = False  # for the call; with `backward`, for one before it
    large: bool = False  # too slow for an interpreter or an emulator

    @property
    @abstractmethod
    def op(self) -> str:
        """The op's name in `torch.ops.vitops`."""

    @property
    def features(self) -> frozenset[str]:
        """What a backend must have opted in to."""
        return frozenset()

    def lacking_in(self, backend: str) -> frozenset[str]:
        """Our own backends are held to a grid's bias also where it is composed for them."""
        found = find(backend)
        return self.features - {*found.features, *([] if found.is_external else ["grid_bias"])}

    def check(self, backend: str | None, dtype: torch.dtype, device: Device = "cpu", *, backward: bool = False) -> None:
        """Raise `AssertionError` unless `backend`, or the default for None, meets the contract on this case.

        Without `backward` the outputs are judged; with it, the gradients. If the backend declines, the
        `RuntimeError` of `use_backend` passes through. A case of a feature that the backend lacks checks nothing, so
        that a loop which was written before the feature stays green.
        """
        if backend is not None and self.lacking_in(backend):
            return
        values = self._values(dtype, device)
        inputs = self._given(values)
        try:
            self._check(backend, dtype, values, inputs, backward)
        except BackendDeclinedError:
            raise
        except Exception as error:
            account = self._account(inputs)
            if isinstance(error, AssertionError):
                raise AssertionError(f"{error}\n{account}") from error
            vars(error).setdefault("__notes__", []).append(account)  # `add_note`, which Python 3.10 lacks
            raise

    def _account(self, inputs: Tensors) -> str:
        """The call, for whoever must reproduce it."""
        names = [argument.name for argument in schemas[self.op].arguments]
        given = zip(names, self._arguments(inputs), strict=False)
        return "\n".join([f"in {self.op}, with", *(f"  {name}: {_spelled(x)}" for name, x in given if x is not None)])

    def _check(self, backend: str | None, dtype: torch.dtype, values: Tensors, inputs: Tensors, backward: bool) -> None:
        before = {name: x.clone() for name, x in inputs.items()}
        upstream = self._upstream(values) if backward else None
        given_upstream = upstream and self._given_upstream(upstream)
        with forcing(backend), _uninitialised_memory_as_nan(), _default_dtype(self.default_dtype):
            results = self._results(inputs, given_upstream)
        for name, x in inputs.items():
            if not torch.allclose(x, before[name], rtol=0, atol=0, equal_nan=True):
                raise AssertionError(f"{name} was written to")
        pytorch, exact = self._expected(values, upstream)
        storages = {x.untyped_storage().data_ptr() for x in inputs.values()}
        for name, result in results.items():
            if not result.is_contiguous() or (result.numel() and result.untyped_storage().data_ptr() in storages):
                raise AssertionError(f"{name} is not a fresh, contiguous tensor")
            self._judge(name, result, exact[name], pytorch[name], dtype)

    def _expected(self, values: Tensors, upstream: Tensors | None) -> tuple[Tensors, Tensors]:
        """The results of PyTorch's own path, and the exact ones."""
        pytorch = evaluate(self._oracle, values, upstream)
        return pytorch, evaluate(self._oracle, _in_float64(values), upstream and _in_float64(upstream))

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

    def _results(self, inputs: Tensors, upstream: Tensors | None) -> Tensors:
        if self.inference_mode:
            with torch.inference_mode():
                results = self._run({name: x.clone() for name, x in inputs.items()})
            if upstream is None:
                return results
        return evaluate(self._run, inputs, upstream)

    def _run(self, inputs: Tensors) -> Tensors:
        return self._call(self._arguments(inputs))

    def _call(self, arguments: Sequence[Any]) -> Tensors:
        outputs = getattr(torch.ops.vitops, self.op)(*arguments)
        return dict(zip(self._output_names(), outputs if isinstance(outputs, tuple) else [outputs], strict=True))

    def _upstream(self, values: Tensors) -> Tensors:
        generator = self._generator("upstream")
        upstream = {name: normal(generator, x.shape).to(x) for name, x in self._oracle(values).items()}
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
        if "cos" in values and self.layout not in ("packed", *SHARING):
            inputs["cos"], inputs["sin"] = lay_out([values["cos"], values["sin"]], self.layout)
        return inputs

    def _finished(self, values: Tensors, table_rows: Sequence[int], dtype: torch.dtype, device: Device) -> Tensors:
        """`values` in `dtype` on `device`, followed by the tables if the case has any."""
        values = {name: x.to(device, dtype) for name, x in values.items()}
        if self.layout in SHARING:
            values = {name: x.contiguous() for name, x in self._laid_out(values).items()}
        if self.pairs is not None:
            angles = 3 * normal(self._generator("tables"), (*table_rows, self.pairs))
            table_dtype = self.table_dtype or torch.promote_types(dtype, torch.float32)
            values |= {"cos": angles.cos().to(device, table_dtype), "sin": angles.sin().to(device, table_dtype)}
        return values

    def _generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self.name} {purpose}".encode()))


def _spelled(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    layout = f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
    if x.is_floating_point():
        return f"{layout}, strides {list(x.stride())}, storage offset {x.storage_offset()}"
    return f"{layout}, {reprlib.repr(x.tolist())}" if x.is_cpu else layout  # a failed device may not answer


def normal(generator: torch.Generator, shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def _in_float64(tensors: Tensors) -> Tensors:
    return {name: x.cpu().double() for name, x in tensors.items()}


def evaluate(function: Callable[[Tensors], Tensors], inputs: Tensors, upstream: Tensors | None) -> Tensors:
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
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _uninitialised_memory_as_nan() -> Iterator[None]:
    """In deterministic mode `torch.empty` fills with NaN, so an output that a kernel skips shows."""
    enabled, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
