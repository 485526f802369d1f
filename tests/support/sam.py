"""Tiny towers that have SAM's attention, with random weights and position tables."""

import importlib

import pytest

from tests.support.encoders import noise
from tests.support.packs import DEVICE
from vitops.integrations.transformers import miniature

# The grid is 5 by 5, so the windows are padded. Block 1 is global, except in SegGPT, where all are.
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 20, "patch_size": 4}
SAM = SIZES | {"mlp_dim": 40, "output_channels": 8, "window_size": 3, "global_attn_indexes": [1]}
DOWNSAMPLED = SAM | {"downsample_channels": [8, 8]}
FORMULAS = SAM | {f"post_conv_{name}_channels": 8 for name in ("in", "mid", "out")} | {"decoder_hidden_size": 8}
SEGGPT = SIZES | {"image_size": [24, 12], "pretrain_image_size": 12, "mlp_dim": 40, "merge_index": 0}
SEGGPT |= {"intermediate_hidden_state_indices": [2], "drop_path_rate": 0.0}
VITDET = SIZES | {"pretrain_image_size": 20, "window_size": 3, "window_block_indices": [0, 2]}
VITDET |= {"use_relative_position_embeddings": True}
TOWERS = {
    "sam": ("SamVisionEncoder", "SamVisionConfig", SAM),
    "sam_hq": ("SamHQVisionEncoder", "SamHQVisionConfig", SAM),
    "got_ocr2": ("GotOcr2VisionEncoder", "GotOcr2VisionConfig", SAM),
    "deepseek_ocr2": ("DeepseekOcr2SamVisionEncoder", "DeepseekOcr2SamVisionConfig", DOWNSAMPLED),
    "unlimited_ocr": ("UnlimitedOcrSamVisionEncoder", "UnlimitedOcrSamVisionConfig", DOWNSAMPLED),
    "pp_formulanet": ("PPFormulaNetVisionModel", "PPFormulaNetVisionConfig", FORMULAS),
    "slanext": ("SLANeXtVisionEncoder", "SLANeXtVisionConfig", SAM),
    "seggpt": ("SegGptModel", "SegGptConfig", SEGGPT),
    "vitdet": ("VitDetModel", "VitDetConfig", VITDET),
}
WITH_SDPA = ("sam", "sam_hq", "deepseek_ocr2", "unlimited_ocr")
EVERY_KIND = [(name, "eager") for name in TOWERS] + [(name, "sdpa") for name in WITH_SDPA]


def code_of(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def make_sam(name="sam", implementation="eager", **changes):
    tower, config, fields = TOWERS[name]
    kind = getattr(code_of(name), tower)
    configs = importlib.import_module(f"transformers.models.{name}.configuration_{name}")
    model = kind(getattr(configs, config)(**fields | changes, attn_implementation=implementation)).eval()
    miniature.randomise(model)
    return model.to(DEVICE)


def sam_inputs(name="sam", batch=2, height=20, width=20):
    if name != "seggpt":
        return {"pixel_values": noise(batch, 3, height, width)}
    return dict(zip(("pixel_values", "prompt_pixel_values", "prompt_masks"), noise(3, batch, 3, 12, 12), strict=True))
