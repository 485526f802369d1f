"""What is watching a call: a tracer, a dispatch mode, a transform or a checkpoint."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vitops._internals import torch as internals

Answer = TypeVar("Answer")

_is_fake = internals.is_fake.or_else(lambda x: False)
_saved_tensor_hooks = internals.saved_tensor_hooks.or_else(lambda ignore_tracing: None)
in_func_transform = internals.in_func_transform.or_else(bool)
dispatch_modes = internals.dispatch_mode_count.or_else(int)


def is_traced(x: Tensor) -> bool:
    # `is_compiling` would also be true while another thread compiles (pytorch#184614).
    if torch.compiler.is_dynamo_compiling():
        return True
    return x.is_meta or (type(x) is not Tensor and _is_fake(x)) or torch.jit.is_tracing() or bool(get_proxy_mode())


def is_readable(x: Tensor) -> bool:
    """A tracer would freeze what we read into its graph, and the capture of a CUDA graph allows no read."""
    return not is_traced(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def is_compiled() -> bool:
    """Whether Dynamo is tracing a graph that will not be stored, and so may hold ops that have no form in ONNX."""
    return torch.compiler.is_dynamo_compiling() and not _is_exporting()


@torch.compiler.assume_constant_result  # Traced by Dynamo in torch 2.9, it would always be true.
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def current_checkpoint() -> tuple[Any, bool]:
    """The innermost non-reentrant checkpoint, or None outside one, and whether it is recomputing."""
    hooks = None if torch.compiler.is_dynamo_compiling() else _saved_tensor_hooks(False)
    return internals.checkpoint_of(hooks[0]) if hooks else (None, False)


def as_in_the_forward_pass(module: object, answer: Answer) -> Answer:
    """`answer`, or in a checkpoint's recomputation the one that its forward pass got for this module.

    A checkpoint fails unless both take the same path, and by then a hook or a request for outputs may be gone.
    """
    checkpoint, is_recomputing = current_checkpoint()
    if checkpoint is None:
        return answer
    answers: dict[int, Answer] = vars(checkpoint).setdefault("vitops_answers", {})
    if not is_recomputing:
        answers[id(module)] = answer or answers.get(id(module), answer)
    return answers.get(id(module), answer)
