"""What only a GPU can show of a backend: streams, CUDA graphs, waits for the host, and a second device."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import accumulate
from math import nan
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor

import vitops
from vitops._internals import torch as internals
from vitops.cli.check.tasks import NotApplicableError
from vitops.kernels.calls import FEATURES
from vitops.kernels.choice import registry
from vitops.kernels.known_offsets import known, known_offsets, made_by_us
from vitops.testing import _oracle as oracle
from vitops.testing._accuracy import assert_accurate

_TOKENS, _HEADS, _HEAD_SIZE = 520, 2, 80
# Two packs with as many offsets: one full, and one with an empty segment, a longer segment and a tail.
_LENGTHS, _OTHER_LENGTHS = (64, 200, 56, 200), (300, 0, 5, 130)
_BAD_OFFSETS = ((0, 2**30, 2**30 + 64, 2**31 - 1, 8), (-(2**30), 64, 3, -1, _TOKENS + 1))
_SOFTCAP, _ROWS, _COLUMNS = 2.0, 20, 15  # The grid covers the longest segment.
_HALF_A_SECOND = 10**9  # in clock cycles, roughly

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Step:
    """Plain and fused attention, forward and backward, on buffers that stay in place.

    A backend that has every feature also gets a soft cap with ALiBi, and a grid's bias.
    """

    def __init__(self, backend: str, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(_TOKENS, 4, _HEADS, _HEAD_SIZE, generator=generator)
        angles = 3 * torch.randn(_TOKENS, _HEAD_SIZE // 2, generator=generator)
        self.backend, self.has_a_grid = backend, True
        self.values = values.to(device, dtype)  # q, k, v and the output's gradient
        self.cos, self.sin = angles.cos().to(device), angles.sin().to(device)
        self.offsets = torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32, device=device)
        if backend == "cudnn":  # It takes only offsets whose values the host knows, as a patched tower's are.
            self.offsets = known_offsets([0, *accumulate(_LENGTHS)], device)
        self.slopes = (torch.rand(len(_LENGTHS), _HEADS, generator=generator) / 8).to(device)

    def set_offsets(self, offsets: tuple[int, ...]) -> None:
        self.offsets.copy_(torch.tensor(offsets))

    def __call__(self) -> dict[str, Tensor]:
        offsets = self.offsets
        with vitops.use_backend(self.backend):
            return self._results(
                self.values,
                lambda q, k, v: vitops.varlen_attention(q, k, v, offsets),
                lambda q, k, v: vitops.rotary_attention(q, k, v, self.cos, self.sin, offsets),
                lambda q, k, v: vitops.varlen_attention(q, k, v, offsets, softcap=_SOFTCAP, alibi_slopes=self.slopes),
                lambda q, k, v: vitops.grid_bias_attention(q, k, v, *_tables(q), offsets),
            )

    def assert_right(self, results: dict[str, Tensor], lengths: tuple[int, ...] = _LENGTHS) -> None:
        exact, pytorch = (self._expected(values, lengths) for values in (self.values.cpu().double(), self.values))
        for name, result in results.items():
            assert_accurate(name, result, exact[name], pytorch[name])

    def _expected(self, values: Tensor, lengths: tuple[int, ...]) -> dict[str, Tensor]:
        def plain(q: Tensor, k: Tensor, v: Tensor, **changes: Any) -> Tensor:
            return oracle.attention(q, k, v, lengths, lengths, **changes)[0]

        def rotated(x: Tensor) -> Tensor:
            return oracle.rotary(x, self.cos.to(x.device), self.sin.to(x.device), interleaved=False)

        return self._results(
            values,
            plain,
            lambda q, k, v: plain(rotated(q), rotated(k), v),
            lambda q, k, v: plain(q, k, v, softcap=_SOFTCAP, slopes=self.slopes),
            lambda q, k, v: plain(q, k, v, tables=_tables(q)),
        )

    def _results(self, values: Tensor, *attends: Attend) -> dict[str, Tensor]:
        has_features = set(FEATURES) <= set(registry.find(self.backend).features)
        prefixes = ["", "fused ", *(["capped ", "biased "][: 1 + self.has_a_grid] if has_features else [])]
        names = "out", "grad_q", "grad_k", "grad_v"
        results: dict[str, Tensor] = {}
        for prefix, attend in zip(prefixes, attends, strict=False):
            *inputs, grad_out = values.unbind(1)
            leaves = [x.detach().requires_grad_() for x in inputs]
            out = attend(*leaves)
            tensors = out.detach(), *torch.autograd.grad(out, leaves, grad_out)
            results |= {prefix + name: x for name, x in zip(names, tensors, strict=True)}
        return results


def _tables(q: Tensor) -> tuple[Tensor, Tensor]:
    """Channels of q serve as a grid's tables, so their gradients are judged as a part of its own."""
    return q[..., :_ROWS], q[..., -_COLUMNS:]


def _warm_side_stream(step: _Step) -> torch.cuda.Stream:
    """A stream on which `step` has run, so that its kernels are compiled and loaded."""
    stream = torch.cuda.Stream(step.values.device)
    torch.cuda.synchronize(step.values.device)
    with torch.cuda.stream(stream):
        step()
    stream.synchronize()
    return stream


def side_stream(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    step = _Step(backend, dtype, device)
    stream = _warm_side_stream(step)
    values = step.values.clone()
    step.values.fill_(nan)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        # The inputs arrive late, so a kernel that is launched on any other stream reads NaN.
        internals.keep_gpu_busy(_HALF_A_SECOND)
        step.values.copy_(values)
        results = step()
    stream.synchronize()
    step.assert_right(results)


def other_device(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    if torch.cuda.device_count() < 2:
        raise NotApplicableError("needs two GPUs")
    step = _Step(backend, dtype, device)
    other = ((device.index or 0) + 1) % torch.cuda.device_count()
    with torch.cuda.device(other):
        results = step()
        if torch.cuda.current_device() != other:
            raise AssertionError("the call changed the current device")
    step.assert_right(results)


def no_host_sync(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    step = _Step(backend, dtype, device)
    step()
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode(before)
    step.assert_right(results)


def graph_replay(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    step = _Step(backend, dtype, device)
    stream = _warm_side_stream(step)
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        for lengths in (_LENGTHS, _LENGTHS if known(step.offsets) else _OTHER_LENGTHS):
            step.set_offsets((0, *accumulate(lengths)))
            step.values.copy_(step.values.flip(0))
            graph.replay()
            step.assert_right(results, lengths)


def bad_offsets(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    """They point gigabytes away, where an access faults. The kernels must bear them even with no assertion first."""
    step = _Step(backend, dtype, device)
    made_by_us(step.offsets)
    step.has_a_grid = False  # Its own assertion would fail.
    for offsets in _BAD_OFFSETS:
        step.set_offsets(offsets)
        step()
        torch.cuda.synchronize(device)
    step.set_offsets((0, *accumulate(_LENGTHS)))
    step.assert_right(step())


def offsets_assert(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    """An assertion spoils the device for its process, so this takes a new one."""
    aborts = [BrokenProcessPool] if torch.version.hip else []  # On ROCm, an assertion ends the process.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, suppress(*aborts):
        pool.submit(_expect_an_assertion, backend, dtype, device).result()


def _expect_an_assertion(backend: str, dtype: torch.dtype, device: torch.device) -> None:
    step = _Step(backend, dtype, device)
    step()
    step.set_offsets((0, 64, 32, 320, _TOKENS))
    try:
        step()
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        if "assert" in str(error) or "must start at 0" in str(error):
            return
        raise
    raise AssertionError("cu_seqlens that fall gave no error")


CHECKS = {"side stream": side_stream, "other device": other_device}
CHECKS_WITHOUT_WAITING = {"no host sync": no_host_sync, "graph replay": graph_replay}
CHECKS_OF_OFFSETS = {"bad offsets": bad_offsets, "assertion on offsets": offsets_assert}
