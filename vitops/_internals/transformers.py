"""transformers' private names, and the two of accelerate's that its models carry."""

from collections.abc import Callable
from typing import Any

from torch import nn

from vitops._internals.private import MissingNameError, Private

_CAPTURING = "transformers.utils.output_capturing"

# transformers records hidden states and attentions by hooks, which find their pass's lists through this.
collector = Private(f"{_CAPTURING}:_active_collector", "a block that holds its output hooks runs uncompiled")
install_output_hooks = Private(
    f"{_CAPTURING}:maybe_install_capturing_hooks",
    "output_hidden_states needs one uncompiled call before a whole tower is compiled",
)
model_from_config = Private("transformers:PreTrainedModel._from_config", "a tower with random weights cannot be built")

# accelerate's device hooks take over `forward`, and call what they found there under this name.
BENEATH_DEVICE_HOOK = "_old_forward"


def is_output_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == _CAPTURING


def records_inside_blocks(active_collector: Any) -> bool:
    """Whether this pass wants more than hidden states, which are all that is recorded from outside a block."""
    return any("hidden_states" not in name for name in active_collector.get() or ())


def attention_implementation(config: Any) -> str | None:
    """None also where it cannot be read: all of transformers' own give the same answers."""
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: Any, name: str) -> None:
    """On this config alone: the usual setter would reach sub-configs, which a copy shares."""
    config._attn_implementation_internal = name
    if attention_implementation(config) != name:
        raise MissingNameError("transformers", "_attn_implementation_internal", "attention_only=True cannot be used")


def supports_sdpa(kind: type) -> bool | None:
    """None for a class that is no model."""
    return getattr(kind, "_supports_sdpa", None)


def is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("_hf_hook"), "offload", False))


def checkpoint_function(block: nn.Module) -> Any:
    return vars(block).get("_gradient_checkpointing_func") if getattr(block, "gradient_checkpointing", False) else None
