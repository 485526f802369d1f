"""Tiny towers from transformers' own classes, and comparisons with stock."""

import copy
import importlib
import warnings
from contextlib import contextmanager
from importlib.metadata import version

import pytest
import torch
from torch.torch_version import TorchVersion
from torch.utils._pytree import tree_leaves

from tests.support.packs import DEVICE
from vitops.integrations.transformers import miniature
from vitops.integrations.transformers.families import FAMILIES, find_towers
from vitops.integrations.transformers.layouts.grid import Grid

BY_NAME = {family.name: family for family in FAMILIES}
FAMILY_NAMES = list(BY_NAME)
GRID_NAMES = [name for name, family in BY_NAME.items() if isinstance(family.layout, Grid)]
WHOLE_NAMES = [name for name, family in BY_NAME.items() if not family.layout.why_not_whole]
REBUILT_SINCE_5_17 = ["kimi_k25", "minicpmv4_6", "muse_glimmer", "pixtral", "radio"]
ONE_OF_EACH_KIND = ["qwen3_vl", "qwen2_5_vl", "idefics3"]
ONE_OF_EACH_LAYOUT = list({(row.layout, row.attention): name for name, row in reversed(BY_NAME.items())}.values())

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
    family = BY_NAME[name]
    module = pytest.importorskip(f"transformers.models.{family.name}.modeling_{family.name}")
    if name == "minimax_m3_vl" and not hasattr(module, "get_vision_attention_seqlens"):
        pytest.skip("this transformers has no packed MiniMax tower")
    if name in REBUILT_SINCE_5_17 and TorchVersion(version("transformers")) < "5.27":
        pytest.skip("this transformers may build the tower differently, and it then has no row")
    configs = importlib.import_module(module.__name__.replace("modeling_", "configuration_"))
    if name in ("radio", "llava_onevision1_5"):
        config_class = getattr(module, family.tower).config_class
    else:
        config_class = next(value for key, value in vars(configs).items() if "Vision" in key and key in configs.__all__)
    config = miniature.tiny_config(config_class(patch_size=4), **changes)
    if hasattr(config, "window_size"):
        config.window_size = 4 * config.patch_size * config.spatial_merge_size
    return miniature.tiny_tower(getattr(module, family.tower), config).to(DEVICE)


def stock_and_copy(name="qwen2_5_vl", **changes):
    stock = make_tower(name, **changes)
    return stock, copy.deepcopy(stock)


def layout_of(tower):
    return find_towers(tower)[0].family.layout


def make_inputs(tower, grid=GRIDS[5]):
    """Pixels, and the tower's other inputs. A tower that takes no video gets each frame as an image."""
    layout = layout_of(tower)
    if getattr(layout, "resampler", None):  # these models hand their tower a video as single frames
        grid = [(1, rows, columns) for frames, rows, columns in grid for _ in range(frames)]
    return layout.inputs(tower, grid)


def run(tower, inputs, **options):
    """A tower, or what wraps one."""
    pixels, *others = inputs
    found = find_towers(tower) if isinstance(tower, torch.nn.Module) else []
    if not found:
        return tower(pixels, **{"patch_attention_mask" if pixels.dim() == 4 else "grid_thw": others[0]}, **options)
    layout = found[0].family.layout
    keywords = dict(zip(layout.names, others, strict=True))
    return tower(pixels, **keywords, **options)


def blocks_of(tower):
    return find_towers(tower)[0].attention_blocks()


def attention_of(block):
    return next(getattr(block, name) for name in ("attn", "self_attn", "attention") if hasattr(block, name))


def mlp_of(block):
    return next(getattr(block, name) for name in ("mlp", "feed_forward", "fc2") if hasattr(block, name))


def rotary_of(tower):
    return next(module for module in tower.modules() if hasattr(module, "inv_freq"))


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


@contextmanager
def one_warning(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(each.message) for each in caught if str(each.message).startswith("vitops"))
    assert cause in message
    assert "\n" not in message


def loss_of(outputs):
    leaves = tree_leaves(dict(outputs))
    return sum(
        (x.float() * torch.arange(x.numel(), device=x.device).view(x.shape).cos()).sum()
        for x in leaves
        if x is not None
    )


def gradients(model, inputs, call=None, **options):
    """Every gradient in one vector: some, such as a key bias's, are zero but for rounding."""
    model.zero_grad()
    loss_of(run(model if call is None else call, inputs, **options)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def every_family(names=FAMILY_NAMES, quick=ONE_OF_EACH_KIND):
    """Parameters for all the families, of which `make test` runs the quick ones."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
