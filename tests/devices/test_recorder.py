"""`Recorder`, and PyTorch's real `torch.cuda.graph`, on a stand-in for streams, captures and cuBLAS's workspaces."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from vitops.integrations.transformers import recorder
from vitops.integrations.transformers.recorder import Recorder

CPU, STREAMS = torch.device("cpu"), 3


class Cuda:
    """It has the faults of the real one: a failed capture is never wound up, and a graph keeps no workspace alive."""

    def __init__(self, monkeypatch):
        self.callers = self.current = SimpleNamespace(cuda_stream="default")
        self.serials = {0: count(), -1: count(), "pools": count()}
        self.capture = self.allocating_from = None
        self.is_generator_capturing = False
        self.workspaces = {}  # For each stream, the pool that its workspace came from; None is the common one.
        stand_ins = {
            "Stream": self.new_stream,
            "Event": lambda: None,
            "CUDAGraph": self.new_graph,
            "graph_pool_handle": lambda: (0, next(self.serials["pools"])),
            "stream": self.stream,
            "current_stream": lambda: self.current,
            "current_device": int,
            "synchronize": int,
            "empty_cache": int,
        }
        for name, value in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.workspaces.clear, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.stop_allocating, raising=False)
        monkeypatch.setattr(torch._C, "_host_emptyCache", int, raising=False)

    def new_stream(self, device=None, priority=0):
        """There are few of each priority, and they are handed out in turn."""
        return SimpleNamespace(cuda_stream=(priority, next(self.serials[priority]) % STREAMS))

    def stream(self, stream):
        cuda = self

        class Context:
            def __enter__(self):
                self.before, cuda.current = cuda.current, stream

            def __exit__(self, *error):
                cuda.current = self.before

        return Context()

    def new_graph(self):
        def capture_begin(pool="its own", **options):
            assert self.allocating_from is None, "the allocator is still capturing"
            self.capture, self.allocating_from, self.is_generator_capturing = graph, pool, True

        def capture_end():
            self.capture = None
            if graph.is_spoilt:
                raise RuntimeError("operation failed due to a previous error during capture")
            self.allocating_from, self.is_generator_capturing = None, False

        graph = SimpleNamespace(is_spoilt=False, workspaces=[], capture_begin=capture_begin, capture_end=capture_end)
        graph.replay = lambda: graph.workspaces
        return graph

    def stop_allocating(self, device, pool):
        if self.allocating_from != pool:
            raise RuntimeError("not currently recording to that pool")
        self.allocating_from = None

    def multiply(self):
        pool = self.workspaces.setdefault(self.current.cuda_stream, self.allocating_from)
        if self.capture:
            self.capture.workspaces.append(pool)

    def wait(self):
        if self.capture:
            self.capture.is_spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")


@pytest.fixture
def cuda(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("`vitops check` records real graphs")
    monkeypatch.setattr(recorder, "_used_streams", set())
    return Cuda(monkeypatch)


def test_a_graph_owns_its_workspace(cuda):
    for _ in range(STREAMS):  # Other code has multiplied on every ordinary stream.
        with cuda.stream(cuda.new_stream()):
            cuda.multiply()
    others = dict(cuda.workspaces)
    for index in range(2 * STREAMS + 1):
        each = Recorder(CPU)
        assert [each.record(cuda.multiply)[0]() for _ in range(2)] == [[(0, index)]] * 2
        if index < STREAMS:
            assert others.items() <= cuda.workspaces.items(), "a graph of the user's may point to one of these"


def raise_while_capturing(cuda):
    if cuda.capture:
        raise ValueError("bad input")


@pytest.mark.parametrize("fault", [Cuda.wait, raise_while_capturing, lambda cuda: 1 / 0])
def test_a_capture_that_fails_leaves_nothing_behind(cuda, fault):
    with pytest.raises((RuntimeError, ValueError, ZeroDivisionError)):
        Recorder(CPU).record(lambda: fault(cuda))
    assert cuda.current is cuda.callers
    assert (cuda.allocating_from, cuda.is_generator_capturing) == (None, False)


def test_two_towers_capture_in_turn(cuda):
    with ThreadPoolExecutor(2) as pool:
        captures = [pool.submit(Recorder(CPU).record, lambda: time.sleep(0.02)) for _ in range(2)]
    assert [each.exception() for each in captures] == [None, None]
