"""Replacements for vLLM's `MMEncoderAttention` and `ApplyRotaryEmb`. What they decline, vLLM's own code runs."""

from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.platforms import current_platform

from vitops.integrations.vllm import calls
from vitops.kernels.choice.explain import explain

_logger = init_logger("vllm.vitops")  # vLLM prints only the loggers under its own name

# Models call some of these directly, so overriding `forward` would not do.
_FORWARDS = ("forward_native", "forward_cpu", "forward_cuda", "forward_hip", "forward_xpu", "forward_oot")


def _routed(layer: Any) -> Any:
    """Make each forward of a layer class try its `with_vitops` first, which returns None to decline."""

    def preferring_vitops(own: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
            out = self.with_vitops(*args, **kwargs) if self.uses_vitops else None
            return own(self, *args, **kwargs) if out is None else out

        return forward

    for name in _FORWARDS:
        setattr(layer, name, preferring_vitops(getattr(layer, name)))
    return layer


@_routed
class VitopsEncoderAttention(MMEncoderAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        reason = self._reason_to_decline()
        if reason:
            _logger.info_once("vitops leaves MMEncoderAttention to vLLM: %s", reason)
        else:
            _logger.info_once("vitops runs MMEncoderAttention, on its %s backend", self._backend())
        self.uses_vitops = reason is None

    def _backend(self) -> str | None:
        q = torch.empty(1, 256, self.num_heads, self.head_size, device=current_platform.device_type)
        return explain(calls.attend, q, q, q, None, scale=self.scale).backend

    def _reason_to_decline(self) -> str | None:
        if self.fp8_enabled:
            return "it has no FP8 attention"
        if self.attn_backend.name != "TORCH_SDPA":
            return f"its {self.attn_backend.name} backend is a fused kernel for packed sequences already"
        if envs.VLLM_BATCH_INVARIANT:
            return "VLLM_BATCH_INVARIANT is set, and only its cpu backend promises that"
        return None

    def with_vitops(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | int | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor | None:
        if cu_seqlens is None and not query.is_cpu:  # one call to SDPA, which has the device's best dense kernel
            return None
        q, k, v = self.view_qkv_to_4d(query, key, value, query.shape[0], query.shape[1], key.shape[1])
        out = calls.attend(q, k, v, cu_seqlens, scale=self.scale)
        return out if query.dim() == 4 else out.flatten(2)


@_routed
class VitopsRotary(ApplyRotaryEmb):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Towers force the op on. Where vLLM disables it, in a compiled language model, Inductor is meant to fuse it.
        self.uses_vitops = self._enforce_enable or self.enabled()

    def with_vitops(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
        # On a GPU, vLLM has a fused kernel of its own.
        if not x.is_cpu or not calls.has_row_per_token(x, cos):
            return None
        return torch.ops.vitops.rotary.default(x, cos, sin, not self.is_neox_style)  # type: ignore[no-any-return]


def register() -> None:
    """Replace each of the two layers that no other plugin has. Layers that are already built stay as they are."""
    replaced = []
    for stock, ours in ((MMEncoderAttention, VitopsEncoderAttention), (ApplyRotaryEmb, VitopsRotary)):
        name = stock.__name__
        if name not in op_registry_oot:
            CustomOp.register_oot(ours, name=name)
            ours.name = stock.name  # which registering overwrites, and by which `custom_ops` turns an op on or off
        owner = op_registry_oot[name]
        if owner is ours:
            replaced.append(name)
        else:
            _logger.warning_once("vitops leaves %s to %s.%s", name, owner.__module__, owner.__qualname__)
    # vLLM keys its compile cache on this table. Without a row, it would load a graph that was traced with us off.
    envs.environment_variables["VITOPS_VLLM"] = lambda: " ".join([metadata.version("vitops"), *replaced])
