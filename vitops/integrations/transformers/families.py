"""The model families that `patch` knows: one row each, over a layout and a kind of attention."""

from dataclasses import dataclass, replace

from torch import nn

from vitops._internals.torch import inside_checkpoint_wrapper
from vitops.integrations.transformers.layouts import audio, padded, sized
from vitops.integrations.transformers.layouts.grid import Grid
from vitops.integrations.transformers.layouts.grids.antialiased import Antialiased
from vitops.integrations.transformers.layouts.grids.base import OwnGrid
from vitops.integrations.transformers.layouts.grids.class_tokens import ClassTokens
from vitops.integrations.transformers.layouts.grids.convolved import Convolved
from vitops.integrations.transformers.layouts.grids.merged_apart import MergedApart
from vitops.integrations.transformers.layouts.grids.pooled_clips import PooledClips
from vitops.integrations.transformers.layouts.grids.shuffled_windows import ShuffledWindows
from vitops.integrations.transformers.layouts.layout import Layout
from vitops.integrations.transformers.layouts.tiles import Tiles
from vitops.integrations.transformers.parts.attention import Attention
from vitops.integrations.transformers.parts.masked import Masked
from vitops.integrations.transformers.parts.packed import Packed

_GRID, _WINDOWED = Grid(), Grid(windows=True)
_INTERPOLATED, _RESAMPLED = Grid(position_table=""), Grid(resampler="embeddings")

_PACKED, _NORMED = Packed(), Packed(norms=("q_norm", "k_norm"))
_SIGLIP_LAYERS = "self_attn", ("q_proj", "k_proj", "v_proj"), "out_proj"
_SIGLIP = Packed(*_SIGLIP_LAYERS, returns_weights=True)
_MASKED_SIGLIP = Masked(*_SIGLIP_LAYERS, scale="scale", dropout="dropout", returns_weights=True)
_QKV = ("q_proj", "k_proj", "v_proj")
_SPLIT, _UNROTATED = Packed(projections=_QKV), replace(_SIGLIP, rotates=False)
_HUNYUAN = replace(_UNROTATED, output="o_proj", dropout=None)
_AUDIO = replace(_UNROTATED, returns_weights=False)
_BATCHED = Masked("attention", _QKV, "o_proj", returns_weights=True, passes_keywords=True)

_STRIP = sized.Strip(carriers=("embeddings",))
_NEWLINES = "its merger adds a token to each row of each image, in a Python loop"


@dataclass(frozen=True)
class Family:
    name: str  # the folder in transformers.models
    tower: str  # the class
    layout: Layout = _GRID
    attention: Attention = _PACKED
    blocks: str = "blocks"
    all_blocks_attend: bool = True


FAMILIES = (
    Family("qwen2_vl", "Qwen2VisionTransformerPretrainedModel"),
    Family("ernie4_5_vl_moe", "Ernie4_5_VLMoeVisionTransformerPretrainedModel"),
    Family("glm_ocr", "GlmOcrVisionModel", _GRID, _NORMED),
    Family("glm5_next", "Glm5NextVisionModel", _GRID, _NORMED),
    Family("dots3_note", "Dots3NoteVisionModel", _GRID, _NORMED),
    Family("minimax_m3_vl", "MiniMaxM3VLVisionModel", Grid(clips=True), _SIGLIP, "layers"),
    Family("qwen3_vl", "Qwen3VLVisionModel", _INTERPOLATED),
    Family("qwen3_vl_moe", "Qwen3VLMoeVisionModel", _INTERPOLATED),
    Family("qwen3_omni_moe", "Qwen3OmniMoeVisionEncoder", _INTERPOLATED),
    Family("qwen3_5", "Qwen3_5VisionModel", _INTERPOLATED),
    Family("qwen3_5_moe", "Qwen3_5MoeVisionModel", _INTERPOLATED),
    Family("qwen4", "Qwen4VisionModel", _INTERPOLATED),
    Family("qwen4_exp", "Qwen4ExpVisionModel", _INTERPOLATED),
    Family("qwen4_moe", "Qwen4MoeVisionModel", _INTERPOLATED),
    Family("cohere_compass", "CohereCompassVisionModel", _INTERPOLATED),
    Family(
        "paddleocr_vl",
        "PaddleOCRVisionTransformer",
        Grid(position_table="embeddings", raster=True, patch_dim=1),
        _SIGLIP,
        "encoder.layers",
    ),
    Family("glm4v", "Glm4vVisionModel", _RESAMPLED),
    Family("glm4v_moe", "Glm4vMoeVisionModel", _RESAMPLED),
    Family("glm_image", "GlmImageVisionModel", _RESAMPLED, Packed(rotates=False)),
    Family("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", _WINDOWED),
    Family("qwen2_5_omni", "Qwen2_5OmniVisionEncoder", _WINDOWED, Packed(projections=("q", "k", "v"))),
    Family("exaone4_5", "Exaone4_5_VisionModel", _WINDOWED),
    Family("ovis2_5", "Ovis2_5VisionModel", Grid(windows=True, position_table="embeddings"), _SIGLIP, "layers"),
    Family("idefics3", "Idefics3VisionTransformer", Tiles(), _MASKED_SIGLIP, "encoder.layers"),
    Family("smolvlm", "SmolVLMVisionTransformer", Tiles(), _MASKED_SIGLIP, "encoder.layers"),
    Family("siglip2", "Siglip2VisionModel", padded.Shaped(), _MASKED_SIGLIP, "encoder.layers"),
    Family(
        "gemma4",
        "Gemma4VisionModel",
        padded.Positioned(),
        replace(_BATCHED, name="self_attn", norms=("q_norm", "k_norm", "v_norm"), rotary_axes=2),
        "encoder.layers",
    ),
    Family(
        "kimi_k25",
        "Kimi_K25VisionModel",
        PooledClips(("patch_embed", "patch_embed.pos_emb")),
        _SPLIT,
        "layers",
    ),
    Family("muse_glimmer", "MuseGlimmerVisionModel", ShuffledWindows(), _SPLIT, "layers"),
    Family("muse_spark", "MuseSparkVisionModel", ShuffledWindows(), _SPLIT, "layers"),
    Family(
        "inkling2",
        "Inkling2VisionModel",
        ClassTokens(("embeddings",)),
        replace(_SIGLIP, interleaved=True),
        "layers",
    ),
    Family(
        "cosmos3_edge",
        "Cosmos3EdgeVisionModel",
        Antialiased(),
        replace(_AUDIO, scale="scale", dropout="dropout"),
        "encoder.layers",
    ),
    Family(
        "lfm3_vl",
        "Lfm3VlVisionModel",
        Convolved(),
        replace(_SIGLIP, norms=("q_norm", "k_norm")),
        "layers",
        all_blocks_attend=False,
    ),
    Family("video_llama_3", "VideoLlama3VisionModel", MergedApart(), _SIGLIP, "encoder.layers"),
    Family("minicpm_ocr", "MiniCPMOcrVisionModel", _STRIP, _UNROTATED, "encoder.layers"),
    Family("minicpmv4_6", "MiniCPMV4_6VisionModel", _STRIP, _UNROTATED, "encoder.layers"),
    Family("minicpmv4_7", "MiniCPMV4_7VisionModel", _STRIP, _UNROTATED, "encoder.layers"),
    Family(
        "llava_onevision1_5",
        "LlavaOnevision15VisionModel",
        OwnGrid(("cls_embeddings",), "it adds and removes a class token for each frame, in Python loops"),
    ),
    Family(
        "hunyuan_vl",
        "HunYuanVLVisionTransformer",
        OwnGrid((), _NEWLINES, takes_video=False),
        _HUNYUAN,
        "layers",
    ),
    Family("hy_v4_vl", "HYV4VLVisionModel", OwnGrid((), _NEWLINES), _HUNYUAN, "layers"),
    Family(
        "pixtral",
        "PixtralVisionModel",
        sized.Cropped((), "it crops each image to a size of its own, in a Python loop"),
        replace(_BATCHED, dropout="dropout", rotary_axes=1, offsets="cu_seq_lens_q"),
        "transformer.layers",
    ),
    Family(
        "radio",
        "RadioModel",
        sized.PackedOrWhole((), "it resizes its position table for each image, in a Python loop"),
        replace(_BATCHED, offsets="cu_seqlens"),
        "encoder.layer",
    ),
    Family("qwen2_5_omni", "Qwen2_5OmniAudioEncoder", audio.Clips(), _AUDIO, "layers"),
    Family("qwen3_omni_moe", "Qwen3OmniMoeAudioEncoder", audio.Clips(), _AUDIO, "layers"),
    Family("qwen3_asr", "Qwen3ASREncoder", audio.PaddedClips(), _AUDIO, "layers"),
)

_BY_CLASS = {(f"transformers.models.{row.name}.modeling_{row.name}", row.tower): row for row in FAMILIES}


@dataclass(frozen=True)
class Tower:
    """A tower found in a model."""

    module: nn.Module
    family: Family
    stock_class: type[nn.Module]  # FSDP and others put a subclass in its place

    def blocks(self) -> list[nn.Module]:
        return [inside_checkpoint_wrapper(each) for each in self.module.get_submodule(self.family.blocks).children()]

    def attention_blocks(self) -> list[nn.Module]:
        family = self.family
        return [each for each in self.blocks() if family.all_blocks_attend or hasattr(each, family.attention.name)]


def find_towers(model: nn.Module) -> list[Tower]:
    return [
        Tower(module, family, base)
        for module in model.modules()
        for base in type(module).__mro__
        if (family := _BY_CLASS.get((base.__module__, base.__name__)))
    ]
