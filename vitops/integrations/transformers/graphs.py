"""One CUDA graph for each bucket of sizes, where the host would otherwise be slower than the GPU.

Inductor's own graphs do not serve: each entry into the shared block would free the outputs of the one before.
A graph runs the kernels of an uncaptured pass, so tiny images, and clips of over 17 frames, get graphs of their own.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitops.integrations.arguments import Arguments, map_tensors
from vitops.integrations.int8_weight import Int8Weight
from vitops.integrations.notices import Notices, first_line
from vitops.integrations.transformers.recorder import Recorder
from vitops.integrations.transformers.snapshot import Snapshot
from vitops.integrations.watching import DISPATCH_MODES, TRANSFORMS, why_watched
from vitops.kernels.choice import registry
from vitops.kernels.known_offsets import bounds, noted

# These count patches. Past the last, a GPU has more to do than the host, and padding would only add to it.
BUCKETS = (*range(256, 2048, 256), *range(2048, 4097, 512))
MAX_GRAPHS = 16
_MAX_SEEN = 256
# A grid that has come this often gets a graph with no padding, and the very kernels of an uncaptured pass.
_SIGHTINGS, _MAX_OWN_GRAPHS = 8, 4

Inputs = dict[str, Tensor]


class _Graph(NamedTuple):
    inputs: Inputs
    replay: Callable[[], None]
    outputs: Any


class Graphs:
    """The graphs of one tower. They are dropped when anything in it changes, and a copy starts with none."""

    def __init__(self, notices: Notices) -> None:
        self._notices, self._lock = notices, threading.Lock()
        self._snapshot: Snapshot | None = None
        self._device = torch.device("meta")
        self.recorded: dict[Hashable, _Graph] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self._notices,)

    def are_usable(self, tower: nn.Module, x: Tensor, is_unobserved: Callable[[], bool]) -> bool:
        """False where a replay would skip something that is wanted."""
        # What has been warned of runs as stock, which reads the device.
        if x.device.type != Recorder.device_type or type(x) is not Tensor or self._notices.given:
            return False
        if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type) or registry.is_steered():
            return False
        if why_watched(DISPATCH_MODES | TRANSFORMS):
            return False
        with self._lock:
            if self._snapshot is None or x.device != self._device or not self._snapshot.is_current():
                weights = *tower.parameters(), *tower.buffers()
                self._is_plain = is_unobserved() and all(
                    w.device == x.device and (type(w) is Int8Weight or type(w.data) is Tensor) for w in weights
                )
                self._snapshot, self._device, self._recorder = Snapshot(tower), x.device, Recorder(x.device)
                self._seen: set[Hashable] = set()
                self._sightings: Counter[Hashable] = Counter()
                self._own: set[Hashable] = set()
                self.recorded = {}
            return self._is_plain

    def can_vary_offsets(self, x: Tensor) -> bool:
        """`sdpa` reads them on the host, so a graph of it serves only the offsets that it recorded."""
        return registry.has_fused_attention(x.device, x.dtype, but="sdpa")

    def has_own_graph(self, grid: Hashable, has_buckets: bool) -> bool:
        """Count one more sight of `grid`, and say whether it should run unpadded."""
        if not has_buckets:
            return True
        with self._lock:
            if grid not in self._own and len(self._own) < _MAX_OWN_GRAPHS:
                if len(self._sightings) == _MAX_SEEN:
                    self._sightings.clear()
                self._sightings[grid] += 1
                if self._sightings[grid] == _SIGHTINGS:
                    self._own.add(grid)
            return grid in self._own

    def run(self, function: Callable[[Inputs], Any], inputs: Inputs, keywords: Arguments) -> Any:
        """A copy of `function(inputs)`, which may also depend on `keywords`, or None to run it uncaptured.

        A shape is recorded when it comes a second time, so a tower that is changed for every pass loses nothing.
        """
        if not all(isinstance(value, bool | int | str | None) for value in keywords.values()):
            return None
        kind = *_settings(), *keywords.items(), *map(_signature, inputs.values())
        with self._lock, self._recorder.in_turn():
            graph = self.recorded.get(kind) or self._record(kind, function, inputs)
            if graph is None:
                return None
            for name, x in inputs.items():
                graph.inputs[name].copy_(x, non_blocking=True)
            graph.replay()
            return map_tensors(Tensor.clone, graph.outputs)

    def _record(self, kind: Hashable, function: Callable[[Inputs], Any], inputs: Inputs) -> _Graph | None:
        if kind not in self._seen or len(self.recorded) == MAX_GRAPHS:
            if len(self._seen) == _MAX_SEEN:
                self._seen.clear()
            self._seen.add(kind)
            return None
        static = {name: noted(x.to(self._device, copy=True), bounds(x)) for name, x in inputs.items()}
        try:
            self.recorded[kind] = _Graph(static, *self._recorder.record(lambda: function(static)))
        except Exception as error:  # If the fault was the input's, the uncaptured pass raises it again.
            self._notices.give("the tower runs without CUDA graphs", f"a capture failed ({first_line(error)})")
        return self.recorded.get(kind)


def _signature(x: Tensor) -> Hashable:
    """A graph holds on to what the host knew of offsets, as it does to shapes."""
    return x.shape, x.dtype, (found := bounds(x)) and found.signature()


def _settings() -> tuple[Hashable, ...]:
    precision = torch.backends.cuda.matmul.fp32_precision
    return torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled(), precision
