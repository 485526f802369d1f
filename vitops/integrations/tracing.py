"""What is watching a call: a tracer, a dispatch mode, a transform or a checkpoint."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vitops._internals import torch as internals

Result = TypeVar("Result")

_is_fake = internals.is_fake.or_else(lambda x: False)
_saved_tensor_hooks = internals.saved_tensor_hooks.or_else(lambda ignore_tracing: None)
in_func_transform = internals.in_func_transform.or_else(bool)
dispatch_modes = internals.dispatch_mode_count.or_else(int)


def is_traced(x: Tensor) -> bool:
    # `is_compiling` would also be true while another thread compiles.
    if torch.compiler.is_dynamo_compiling():
        return True
    return x.is_meta or (type(x) is not Tensor and _is_fake(x)) or torch.jit.is_tracing() or bool(get_proxy_mode())


def is_readable(x: Tensor) -> bool:
    """A tracer would freeze what we read into its graph, and the capture of a CUDA graph allows no read."""
    return not is_traced(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def current_checkpoint() -> Any:
    """The hook that packs tensors for the innermost non-reentrant checkpoint, or None outside one."""
    hooks = None if torch.compiler.is_dynamo_compiling() else _saved_tensor_hooks(False)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def just_this_once(instead: Callable[[], Result], usual: Callable[[], Any], device: torch.device) -> Result:
    """Run `instead`, for a reason that will be gone when a checkpoint recomputes this call and runs `usual`.

    A checkpoint fails unless it saves the same tensors both times. So it is shown `usual`, and `instead` keeps its own.
    """
    if current_checkpoint() is None:
        return instead()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        usual()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        return instead()
