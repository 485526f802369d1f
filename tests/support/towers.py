"""Tiny towers from transformers' own classes, and comparisons with stock."""

import copy
import importlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.support.packs import DEVICE
from vitops.integrations.transformers import miniature
from vitops.integrations.transformers.families import FAMILIES, find_towers

FAMILY_NAMES = [family.name for family in FAMILIES]
ONE_OF_EACH_KIND = ["qwen2_vl", "qwen3_vl", "qwen2_5_vl"]

# In merged tokens: several windows, whole windows, the smallest image, thin ones, mixed batches and video.
GRIDS = [
    [(1, 5, 7)],
    [(1, 4, 8)],
    [(1, 3, 2), (1, 6, 5), (1, 1, 1)],
    [(1, 1, 1)],
    [(3, 5, 3)],
    [(1, 9, 1), (2, 2, 6)],
    [(1, 1, 11)],
    [(1, 2, 2)] * 5,
    [(1, 10, 9), (1, 1, 2)],
]


def make_tower(name="qwen2_5_vl", **changes):
    family = FAMILIES[FAMILY_NAMES.index(name)]
    module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    if name == "minimax_m3_vl" and not hasattr(module, "get_vision_attention_seqlens"):
        pytest.skip("this transformers has no packed MiniMax tower")
    configs = importlib.import_module(f"transformers.models.{name}.configuration_{name}")
    config_class = next(value for key, value in vars(configs).items() if "Vision" in key and key in configs.__all__)
    config = miniature.tiny_config(config_class(patch_size=4), **changes)
    if hasattr(config, "window_size"):
        config.window_size = 4 * config.patch_size * config.spatial_merge_size
    return miniature.tiny_tower(getattr(module, family.tower), config).to(DEVICE)


def stock_and_copy(name="qwen2_5_vl", **changes):
    stock = make_tower(name, **changes)
    return stock, copy.deepcopy(stock)


def make_inputs(tower, grid=GRIDS[5]):
    family, merge_size = find_towers(tower)[0].family, tower.config.spatial_merge_size
    if family.resampler:  # these models hand their tower a video as single frames
        grid = [(1, rows, columns) for frames, rows, columns in grid for _ in range(frames)]
    grid_thw = torch.tensor(grid, dtype=torch.int64).view(-1, 3) * torch.tensor([1, merge_size, merge_size])
    return miniature.random_pixels(tower, family, grid_thw), grid_thw.to(DEVICE)


def run(tower, inputs, **options):
    return tower(inputs[0], grid_thw=inputs[1], **options)


def assert_near(ours, stock, tolerance=1e-5):
    """The same structure, and each tensor's largest error within `tolerance` of its largest value."""
    if isinstance(stock, dict):
        assert list(ours) == list(stock)
        ours, stock = dict(ours), dict(stock)
    assert tree_leaves(stock)
    for a, b in zip(tree_leaves(ours), tree_leaves(stock), strict=True):
        if b is None:
            assert a is None
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a.double() - b.double()).abs().max() <= tolerance * b.double().abs().max()


def loss_of(outputs):
    leaves = tree_leaves(dict(outputs))
    return sum((x.float() * torch.arange(x.numel(), device=x.device).view(x.shape).cos()).sum() for x in leaves)


def gradients(model, inputs, call=None):
    """Every gradient in one vector: some, such as a key bias's, are zero but for rounding."""
    model.zero_grad()
    loss_of(run(model if call is None else call, inputs)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def every_family():
    """Parameters for all the families. All but one of each kind are slow."""
    return [pytest.param(name, marks=() if name in ONE_OF_EACH_KIND else pytest.mark.slow) for name in FAMILY_NAMES]
