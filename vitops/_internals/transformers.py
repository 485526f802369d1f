"""transformers' private names, and those of accelerate's that its models carry."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from vitops._internals.private import Private, closure_of

_CAPTURING, COLLECTOR = "transformers.utils.output_capturing", "_active_collector"

# transformers records hidden states and attentions by hooks, which find their pass's lists through this.
collector = Private(f"{_CAPTURING}:{COLLECTOR}", "a block that holds its output hooks runs uncompiled")
install_output_hooks = Private(
    f"{_CAPTURING}:maybe_install_capturing_hooks",
    "output_hidden_states needs one uncompiled call before a whole tower is compiled",
)
model_from_config = Private("transformers:PreTrainedModel._from_config", "a tower with random weights cannot be built")
_NO_CHECKPOINTS = "an int8 checkpoint cannot be loaded"
weight_conversions = Private("transformers.conversion_mapping:get_model_conversion_mapping", _NO_CHECKPOINTS)
renaming = Private("transformers.core_model_loading:WeightRenaming", _NO_CHECKPOINTS)
rename_key = Private("transformers.core_model_loading:rename_source_key", _NO_CHECKPOINTS)
dtype_plan = Private("transformers:PreTrainedModel._get_dtype_plan", _NO_CHECKPOINTS)

# A config names its attention function in this attribute.
IMPLEMENTATION = "_attn_implementation"

# accelerate's device hooks take over `forward`, and call what they found there under this name.
BENEATH_DEVICE_HOOK = "_old_forward"


def is_output_hook(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "__module__", None) == _CAPTURING


def collector_if_loaded() -> Any:
    """The context variable that holds the lists of a pass. It is None in a process that has no use for it."""
    return collector.or_else(None) if _CAPTURING in sys.modules else None


@contextmanager
def while_a_block_compiles() -> Iterator[None]:
    """Show the trace of a block no lists, so that its output hooks are idle, and leave every other thread its own.

    Dynamo cannot trace a context variable. And while any thread compiles, transformers 5 has all threads share one set
    of lists, so that they lose their outputs (since pytorch#184614).
    """
    active = collector_if_loaded()
    if (variable := getattr(active, "context_var", None)) is None:
        yield
        return
    active.set, active.get = variable.set, lambda: None if torch.compiler.is_dynamo_compiling() else variable.get()
    try:
        yield
    finally:
        del active.set, active.get


def records_more_than_hidden_states() -> bool:
    """Dynamo can trace this, unlike `has_outputs_to_record`. It errs towards true."""
    active = getattr(sys.modules.get(_CAPTURING), COLLECTOR, None)
    return active is None or any("hidden_states" not in name for name in active.get() or ())


def has_outputs_to_record(hook: Any) -> bool:
    """Whether an output hook has something to record in this pass."""
    if not (wanted := collector.get().get()):
        return False
    return (key := closure_of(hook).get("key")) is None or key in wanted


def attention_implementation(config: Any) -> str | None:
    """None also where it cannot be read: all of transformers' own give the same answers."""
    return getattr(config, IMPLEMENTATION, None)


def saves_only_adapters(model: nn.Module) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def keys_left_out_of_checkpoints(model: nn.Module) -> Collection[str]:
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def supports_sdpa(kind: type) -> bool | None:
    """None for a class that is no model."""
    return getattr(kind, "_supports_sdpa", None)


def _device_hooks(hook: Any) -> list[Any]:
    is_chain = _is_accelerates(type(hook), "SequentialHook")
    return [each for link in hook.hooks for each in _device_hooks(link)] if is_chain else [hook]


def _is_accelerates(value: Any, name: str) -> bool:
    return getattr(value, "__module__", None) == "accelerate.hooks" and value.__name__ == name


def only_moves_tensors(module: nn.Module) -> bool:
    """Whether all that stands above `BENEATH_DEVICE_HOOK` is what `device_map` puts there."""
    hooks = _device_hooks(vars(module).get("_hf_hook"))
    is_topmost = _is_accelerates(getattr(vars(module).get("forward"), "func", None), "new_forward")
    is_stock = all(_is_accelerates(type(each), "AlignDevicesHook") for each in hooks)
    return is_topmost and is_stock and not any(vars(each).keys() & {"pre_forward", "post_forward"} for each in hooks)


def are_any_offloaded(modules: Sequence[nn.Module]) -> bool:
    hooks = [hook for each in modules if "_hf_hook" in each.__dict__ for hook in _device_hooks(vars(each)["_hf_hook"])]
    return any(getattr(each, "offload", False) for each in hooks)


def checkpoint_function(block: nn.Module) -> Any:
    return vars(block).get("_gradient_checkpointing_func") if getattr(block, "gradient_checkpointing", False) else None
