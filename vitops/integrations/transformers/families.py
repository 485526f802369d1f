"""The model families that `patch` knows: one row each, over the parts in `parts.py` and `tower.py`."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Attention:
    """Where an attention module keeps its layers."""

    projections: tuple[str, ...] = ("qkv",)  # one packed layer, or one each for q, k and v
    output: str = "proj"
    norms: tuple[str, ...] = ()  # of q and k
    returns_weights: bool = False  # it returns (output, weights)


@dataclass(frozen=True)
class Family:
    name: str  # the folder in transformers.models
    tower: str  # the class
    attention: Attention = Attention()
    blocks: str = "blocks"
    windows: bool = False
    # The module with `num_grid_per_side`, if the tower takes interpolation taps; "" is the tower itself.
    position_table: str | None = None
    # The module that resamples a position table by itself, reading lengths back out of the offsets.
    resampler: str | None = None
    raster: bool = False  # patches come row by row, not merged token by merged token
    clips: bool = False  # attention spans a whole video, and time is a third rotary axis
    patch_dim: int = 0  # of the pixels; 1 means [1, T, channels, height, width]


_NORMED = Attention(norms=("q_norm", "k_norm"))
_SIGLIP = Attention(("q_proj", "k_proj", "v_proj"), "out_proj", returns_weights=True)

FAMILIES = (
    Family("qwen2_vl", "Qwen2VisionTransformerPretrainedModel"),
    Family("ernie4_5_vl_moe", "Ernie4_5_VLMoeVisionTransformerPretrainedModel"),
    Family("glm_ocr", "GlmOcrVisionModel", _NORMED),
    Family("glm5_next", "Glm5NextVisionModel", _NORMED),
    Family("dots3_note", "Dots3NoteVisionModel", _NORMED),
    Family("minimax_m3_vl", "MiniMaxM3VLVisionModel", _SIGLIP, "layers", clips=True),
    Family("qwen3_vl", "Qwen3VLVisionModel", position_table=""),
    Family("qwen3_vl_moe", "Qwen3VLMoeVisionModel", position_table=""),
    Family("qwen3_omni_moe", "Qwen3OmniMoeVisionEncoder", position_table=""),
    Family("qwen3_5", "Qwen3_5VisionModel", position_table=""),
    Family("qwen3_5_moe", "Qwen3_5MoeVisionModel", position_table=""),
    Family("qwen4", "Qwen4VisionModel", position_table=""),
    Family("qwen4_exp", "Qwen4ExpVisionModel", position_table=""),
    Family("qwen4_moe", "Qwen4MoeVisionModel", position_table=""),
    Family("cohere_compass", "CohereCompassVisionModel", position_table=""),
    Family(
        "paddleocr_vl",
        "PaddleOCRVisionTransformer",
        _SIGLIP,
        "encoder.layers",
        position_table="embeddings",
        raster=True,
        patch_dim=1,
    ),
    Family("glm4v", "Glm4vVisionModel", resampler="embeddings"),
    Family("glm4v_moe", "Glm4vMoeVisionModel", resampler="embeddings"),
    Family("glm_image", "GlmImageVisionModel", resampler="embeddings"),
    Family("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", windows=True),
    Family("qwen2_5_omni", "Qwen2_5OmniVisionEncoder", Attention(("q", "k", "v")), windows=True),
    Family("exaone4_5", "Exaone4_5_VisionModel", windows=True),
    Family("ovis2_5", "Ovis2_5VisionModel", _SIGLIP, "layers", windows=True, position_table="embeddings"),
)

_BY_CLASS = {(f"transformers.models.{row.name}.modeling_{row.name}", row.tower): row for row in FAMILIES}


@dataclass(frozen=True)
class Tower:
    """A tower found in a model."""

    module: nn.Module
    family: Family
    stock_class: type[nn.Module]  # FSDP and others put a subclass in its place


def find_towers(model: nn.Module) -> list[Tower]:
    return [
        Tower(module, family, base)
        for module in model.modules()
        for base in type(module).__mro__
        if (family := _BY_CLASS.get((base.__module__, base.__name__)))
    ]


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"{reason}. Supported families: {', '.join(row.name for row in FAMILIES)}. For any other model that uses "
        "transformers' attention interface with cu_seqlens, try vitops.patch(model, attention_only=True)"
    )
