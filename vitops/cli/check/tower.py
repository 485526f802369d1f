"""A compiled tower, on whichever backends the default choice picks."""

import copy
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

import vitops
from vitops.cli.check.tasks import NotApplicableError
from vitops.cli.towers import random_inputs, tiny_tower
from vitops.testing._accuracy import assert_accurate

_GRIDS = ([[1, 18, 12], [2, 6, 10]], [[1, 22, 26]])
# Each bucket is seen, recorded, and replayed on other images. The last input is past them all.
_BUCKETED = (
    *[[[1, 16, 16]]] * 2,
    [[1, 4, 6], [1, 10, 12]],
    *[[[2, 12, 14]]] * 2,
    [[3, 10, 10]],
    [[1, 2, 40]],
    [[1, 66, 64]],
)


@torch.no_grad()
def compiled_tower(dtype: torch.dtype, device: torch.device) -> None:
    """A tiny Qwen2.5-VL tower is as accurate compiled as it is stock, and a second grid compiles nothing."""
    _compare(dtype, device, _GRIDS)


@torch.no_grad()
def buckets(dtype: torch.dtype, device: torch.device) -> None:
    """The same with CUDA graphs, whose outputs must also outlast the calls after them."""
    if "CUDA graphs: 2 recorded" not in vitops.describe(_compare(dtype, device, _BUCKETED, mode="reduce-overhead")):
        raise AssertionError("the tower did not record one CUDA graph for each of two buckets")


def _compare(dtype: torch.dtype, device: torch.device, grids: Sequence[Any], **options: Any) -> Any:
    if find_spec("transformers") is None:
        raise NotApplicableError("needs transformers")
    exact_tower, stock = tiny_tower().double(), tiny_tower(device).to(dtype)
    compiled, results = vitops.compile(copy.deepcopy(stock), **options), []
    inputs = [random_inputs(stock, sizes) for sizes in grids]
    for index, each in enumerate(inputs):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results.append(compiled(*each).last_hidden_state)
    for result, (pixels, grid) in zip(results, inputs, strict=True):
        exact = exact_tower(pixels.cpu().double(), grid.cpu()).last_hidden_state
        assert_accurate(f"last_hidden_state of {grid.tolist()}", result, exact, stock(pixels, grid).last_hidden_state)
    return compiled
