"""A tiny tower of any family, with every weight random so that attention is far from uniform."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from vitops._internals.torch import own_parameters

_WIDTH, _DEPTH = 48, 2
_SIZES = {
    "depth": _DEPTH,
    "num_hidden_layers": _DEPTH,
    "hidden_size": _WIDTH,
    "embed_dim": _WIDTH,
    "adapter_in_dim": _WIDTH,
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 40,
    "moe_intermediate_size": 16,
    "projection_intermediate_size": 40,
    "out_hidden_size": 32,
    "adapter_out_dim": 32,
    "num_position_embeddings": 25,
    "vocab_size": 16,
    "fullatt_block_indexes": [1],
    "layer_types": ["window_attention", "full_attention"],
    "mlp_layer_types": ["dense", "dense"],
    "deepstack_visual_indexes": [0],
    "insert_layer_id": 0,
    **dict.fromkeys(("pos_emb_height", "pos_emb_width", "posemb_grid_size"), 5),
    **dict.fromkeys(("text_hidden_size", "projection_hidden_dim", "output_dim"), 32),
    "num_patches": 25,
    "position_embedding_size": 256,
    "head_dim": _WIDTH // 2,
}


def tiny_config(config: Any, **changes: Any) -> Any:
    """A copy of `config` in which only the sizes differ."""
    fields = copy.deepcopy(config.to_dict())
    fields |= {name: size for name, size in _SIZES.items() if name in fields}
    fields |= {
        name: 5 * config.patch_size for name in ("image_size", "max_image_size", "max_img_size") if name in fields
    }
    if "conv_kernel_size" in fields:  # Some of its blocks do not attend.
        fields |= {"num_hidden_layers": 3, "layer_types": ["full_attention", "conv", "full_attention"]}
    for name in ("per_layer_config", "quantization_config", "dtype", "output_attentions", "output_hidden_states"):
        fields.pop(name, None)
    return type(config)(**(fields | {"return_dict": True, "attn_implementation": "sdpa"} | changes))


def tiny_tower(tower_class: type[nn.Module], config: Any) -> nn.Module:
    """Build a tower on the CPU, in float32 and eval mode. The global random state is left as it was."""
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        tower = tower_class(config).eval()
    for module in tower.modules():  # Under accelerate's `init_empty_weights`, the weights are on the meta device.
        for name, parameter in module.named_parameters(recurse=False):
            own_parameters(module)[name] = nn.Parameter(torch.empty(parameter.shape, dtype=torch.float32, device="cpu"))
    randomise(tower)
    return tower


def randomise(model: nn.Module) -> None:
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator, device="cpu")
            if parameter.dim() > 1:
                parameter.copy_(noise * 1.5 * max(parameter.shape[1:].numel(), 1) ** -0.5)
            else:
                parameter.copy_(0.2 * noise + name.endswith("weight"))


def noise_for(tower: nn.Module, shape: tuple[int, ...]) -> Tensor:
    """Noise that is the same every time, in the tower's dtype and on its device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(next(tower.parameters()))
