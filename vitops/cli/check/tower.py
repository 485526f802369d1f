"""A compiled tower, on whichever backends the default choice picks."""

import copy
from importlib.util import find_spec

import torch

import vitops
from vitops.cli.check.tasks import NotApplicableError
from vitops.cli.towers import random_inputs, tiny_tower
from vitops.testing._accuracy import assert_accurate

_GRIDS = ([[1, 18, 12], [2, 6, 10]], [[1, 22, 26]])


@torch.no_grad()
def compiled_tower(dtype: torch.dtype, device: torch.device) -> None:
    """A tiny Qwen2.5-VL tower is as accurate compiled as it is stock, and a second grid compiles nothing."""
    if find_spec("transformers") is None:
        raise NotApplicableError("needs transformers")
    exact_tower, stock = tiny_tower().double(), tiny_tower(device).to(dtype)
    compiled = vitops.compile(copy.deepcopy(stock))
    for index, sizes in enumerate(_GRIDS):
        pixels, grid = random_inputs(stock, sizes)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = compiled(pixels, grid).last_hidden_state
        exact = exact_tower(pixels.cpu().double(), grid.cpu()).last_hidden_state
        assert_accurate("last_hidden_state", result, exact, stock(pixels, grid).last_hidden_state)
