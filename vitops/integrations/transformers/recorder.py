"""The calls to CUDA behind a tower's graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Recorder:
    """Its graphs share their working memory, so only one may run at a time."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream, self._last_use = torch.cuda.Stream(device), torch.cuda.Event()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """After the last use, on whichever stream that was."""
        with torch.cuda.device(self._device):
            self._last_use.wait()
            try:
                yield
            finally:
                self._last_use.record()

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays `function`, and the outputs that it then fills."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # compiles, checks and loads its kernels, which a capture may not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = function()
        return graph.replay, outputs
