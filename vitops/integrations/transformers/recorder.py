"""The calls to CUDA that record a graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from vitops._internals import torch as internals


class Recorder:
    """Its graphs share their working memory, so only one may run at a time."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream, self._last_use = torch.cuda.Stream(device), torch.cuda.Event()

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
        with self._on_the_side():
            function()  # This compiles, checks and loads its kernels, which a capture may not do.
            graph = torch.cuda.CUDAGraph()
            with _own_cublas_workspace(), self._recovering(), self._capturing(graph, self._pool):
                outputs = function()
        return graph.replay, outputs

    def _capturing(self, graph: torch.cuda.CUDAGraph, pool: Any) -> Any:
        return torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")

    @contextmanager
    def _on_the_side(self) -> Iterator[None]:
        """`torch.cuda.graph` leaves its stream current if the capture fails, and this puts the caller's back."""
        callers = torch.cuda.current_stream()
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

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


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Have cuBLAS take a new workspace from the graph's pool, which lives as long as the graph, and then forget it.

    The one that it has for the stream is freed whenever Inductor records or any graph of that stream dies
    (pytorch#193402).
    """
    internals.clear_cublas_workspaces()
    try:
        yield
    finally:
        internals.clear_cublas_workspaces()
