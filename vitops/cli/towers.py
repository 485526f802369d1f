"""Towers with random weights, for the commands that need a model and no download."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitops._internals.transformers import model_from_config
from vitops.integrations.transformers import miniature

FULL_DEPTH = 32
_FULL_ATTENTION_EVERY = 8


def _config(depth: int) -> Any:
    """Qwen2.5-VL-3B's published sizes. Every eighth layer attends over the whole image, and so does the last."""
    from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig

    return Qwen2_5_VLVisionConfig(
        depth=depth,
        hidden_size=1280,
        intermediate_size=3420,
        num_heads=16,
        out_hidden_size=2048,
        fullatt_block_indexes=sorted({*range(_FULL_ATTENTION_EVERY - 1, depth, _FULL_ATTENTION_EVERY), depth - 1}),
        attn_implementation="sdpa",
    )


def _tower_class() -> Any:
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

    return Qwen2_5_VisionTransformerPretrainedModel


def random_tower(depth: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Any:
    """A stock tower of the 3B model's widths. As in a loaded checkpoint, its rotary frequencies stay float32."""
    return _seeded(_tower_class(), _config(depth), dtype).to(device)


def random_tower_of_tiles(dtype: torch.dtype, device: torch.device) -> Any:
    """granite-docling-258M's published sizes."""
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionConfig, Idefics3VisionTransformer

    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    config = Idefics3VisionConfig(**sizes, image_size=512, patch_size=16, attn_implementation="sdpa")
    return _seeded(Idefics3VisionTransformer, config, dtype).to(device)


def _seeded(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(0)
        return model_from_config.get().__func__(kind, config, dtype=dtype).eval()


def tiny_tower(device: torch.device | str = "cpu", **sizes: Any) -> Any:
    return miniature.tiny_tower(_tower_class(), miniature.tiny_config(_config(FULL_DEPTH), **sizes)).to(device)


def random_inputs(tower: Any, sizes: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Images of this many frames, and rows and columns of patches."""
    from vitops.integrations.transformers.layouts.grid import Grid  # imports Dynamo

    merge = tower.config.spatial_merge_size
    return Grid().inputs(tower, [(frames, rows // merge, columns // merge) for frames, rows, columns in sizes])
