"""One CUDA graph for each bucket of sizes, where the host would otherwise be slower than the GPU.

Inductor's own graphs do not serve: each entry into the shared block would free the outputs of the one before.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitops.integrations.transformers import recorder
from vitops.integrations.transformers.arguments import Arguments, map_tensors
from vitops.integrations.transformers.notices import Notices
from vitops.integrations.transformers.tracing import dispatch_modes, in_func_transform
from vitops.integrations.transformers.watch import Watch
from vitops.kernels.choice import registry

# In patches. Past the last, a GPU has more to do than the host, and padding would only add to it.
BUCKETS = (*range(256, 2048, 256), *range(2048, 4097, 512))
MAX_GRAPHS = 16
_MAX_SEEN = 256

Inputs = dict[str, Tensor]


class _Graph(NamedTuple):
    inputs: Inputs
    replay: Callable[[], None]
    outputs: Any


class Graphs:
    """Of one tower, for as long as nothing in it changes."""

    def __init__(self, weights: list[Tensor], device: torch.device, notices: Notices) -> None:
        self._weights, self._addresses = weights, list(map(Tensor.data_ptr, weights))
        self._device, self._notices, self._recorder = device, notices, recorder.Recorder(device)
        self._lock = threading.Lock()
        self._seen: set[Hashable] = set()
        self.recorded: dict[Hashable, _Graph] = {}

    def is_current(self, device: torch.device) -> bool:
        """A cast or a move gives a weight new memory, and leaves it the same object."""
        return device == self._device and list(map(Tensor.data_ptr, self._weights)) == self._addresses

    def run(self, function: Callable[[Inputs], Any], inputs: Inputs, keywords: Arguments) -> Any:
        """A copy of `function(inputs)`, which may also depend on `keywords`. None if the caller must run uncaptured.

        A shape is recorded when it comes a second time, so a tower that is changed for every pass loses nothing.
        """
        if not all(isinstance(value, bool | int | str | None) for value in keywords.values()):
            return None
        kind = *_settings(), *keywords.items(), *[(x.shape, x.dtype) for x in inputs.values()]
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
            if len(self._seen) < _MAX_SEEN:
                self._seen.add(kind)
            return None
        static = {name: x.to(self._device, copy=True) for name, x in inputs.items()}
        try:
            self.recorded[kind] = _Graph(static, *self._recorder.record(lambda: function(static)))
        except RuntimeError as error:  # if the fault was the input's, the uncaptured pass raises it again
            self._notices.give("the tower runs without CUDA graphs", f"a capture failed ({error}".splitlines()[0] + ")")
        return self.recorded.get(kind)


def graphs_for(tower_watch: Watch, x: Tensor) -> Graphs | None:
    """For a pass on `x` that has just been looked at. None where a replay would skip something that is wanted."""
    notices, findings = tower_watch.graph_notices, tower_watch.latest.findings
    if notices is None or x.device.type != recorder.Recorder.device_type or type(x) is not Tensor:
        return None
    # What has been warned of runs as stock, which reads the device.
    if findings is None or not findings.is_all_unobserved or notices.given:
        return None
    if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type) or registry.is_steered():
        return None
    if dispatch_modes() or in_func_transform():
        return None
    graphs: Graphs | None = findings.kept.get("graphs")
    if graphs is None or not graphs.is_current(x.device):
        weights = tower_watch.weights()
        if any(each.device != x.device or type(each.data) is not Tensor for each in weights):
            return None
        graphs = findings.kept["graphs"] = Graphs(weights, x.device, notices)
    return graphs


def _settings() -> tuple[Hashable, ...]:
    precision = torch.backends.cuda.matmul.fp32_precision
    return torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled(), precision
