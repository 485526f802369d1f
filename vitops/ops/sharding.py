"""DTensor rules for the attention and rotary ops: heads sharded, offsets and rotary tables replicated.

Heads are independent, so an op needs no collective. DTensor redistributes any other placement to one of these.
"""

import sys
from functools import cache, partial
from typing import Any

import torch

_FORWARD_OPS = ("varlen_attention", "grid_bias_attention", "rotary", "rotary_qk", "rotary_attention")
_OPS = [name + suffix for name in _FORWARD_OPS for suffix in ("", "_backward")] + ["cached_attention"]
_REPLICATED = {"cu_seqlens", "cu_seqlens_k", "cos", "sin", "lengths", "starts"}
_HEADS_FIRST = {"lse", "grad_lse"}

schemas: dict[str, Any] = {}  # filled in as the ops are defined


def register_if_in_use() -> None:
    """Called by every fake, which DTensor runs before it looks for a rule.

    Importing DTensor with vitops would cost every user a second, and on some versions import Triton.
    """
    if "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized():
        _register()


@cache
def _register() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    for name in _OPS:
        register_sharding(getattr(torch.ops.vitops, name).default)(partial(_placements, schemas[name]))


def _placements(schema: Any, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    """The choices for one mesh dimension, each as (outputs' placements, tensor arguments' placements)."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    given = zip(schema.arguments, arguments, strict=False)
    tensors = {parameter.name: spec for parameter, spec in given if hasattr(spec, "placements")}
    by_head = [spec for name, spec in tensors.items() if name not in {*_REPLICATED, *_HEADS_FIRST, "alibi_slopes"}]
    replicated = [Replicate()] * len(schema.returns), [Replicate()] * len(tensors)
    # Even shares of q's heads and of k's keep each group of heads on one rank, whichever mesh dimensions shard.
    if any(spec.shape[-2] % spec.mesh.size() for spec in by_head):
        return [replicated]

    def sharded(name: str) -> Any:
        if name in ("grad_cos", "grad_sin"):  # each rank sums over its own heads
            return Partial()
        if name == "alibi_slopes":
            return Shard(tensors[name].ndim - 1)
        return Replicate() if name in _REPLICATED else Shard(0 if name in _HEADS_FIRST else by_head[0].ndim - 2)

    return [replicated, ([sharded(each.name) for each in schema.returns], list(map(sharded, tensors)))]
