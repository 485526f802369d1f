"""The calls to CUDA that record a graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch

from vitops._internals import torch as internals

# A stream and device stand for one cuBLAS workspace. These have had theirs from the pool of some graph of ours.
_used_streams: set[tuple[torch.device, int]] = set()
_one_capture = threading.Lock()  # torch allows one in a process at a time.


class Recorder:
    """Its graphs share their working memory, so only one may run at a time."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._last_use = device, torch.cuda.graph_pool_handle(), torch.cuda.Event()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Wait for the last use, on whichever stream that was."""
        with torch.cuda.device(self._device):
            self._last_use.wait()
            try:
                yield
            finally:
                self._last_use.record()

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Return a callable that replays `function`, and the outputs that a replay fills."""
        function()  # This compiles, checks and loads its kernels, which a capture may not do.
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` leaves its stream current if the capture fails, and the outer block puts the caller's back.
        with _one_capture, torch.cuda.stream(self._stream), self._recovering(), self._capturing(graph, self._pool):
            outputs = function()
        return graph.replay, outputs

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """A stream on which cuBLAS has no workspace yet, so that it takes one from our pool during a capture.

        Any other is freed under the graph when Inductor records, or another graph dies (pytorch#193402). PyTorch hands
        its streams out in turn, and seldom multiplies on those of high priority.
        """
        stream = torch.cuda.Stream(self._device, priority=-1)
        if (self._device, stream.cuda_stream) in _used_streams:
            # This is the last resort, since it also frees the workspaces that other people's graphs may point to.
            internals.clear_cublas_workspaces()
            _used_streams.clear()
        _used_streams.add((self._device, stream.cuda_stream))
        return stream

    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Any:
        return torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """A failed capture may leave the allocator and the random generator capturing (pytorch#171263).

        Every random op would then raise, such as a language model's sampling, until another capture ends well.
        """
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # Later releases have stopped already.
                internals.stop_allocating_from(self._pool, torch.cuda.current_device())
            with suppress(RuntimeError), self._capturing(torch.cuda.CUDAGraph(), None):
                torch.zeros(1, device=self._device)
            raise
