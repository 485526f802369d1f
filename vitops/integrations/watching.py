"""Who could see that a call is computed differently: a tracer, a mode, a hook, a user's code or a checkpoint."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vitops._internals import torch as internals
from vitops._internals import transformers as transformers_internals
from vitops._internals.private import MissingNameError
from vitops.integrations import overrides
from vitops.integrations.source import is_library_code

Answer = TypeVar("Answer")

_is_fake = internals.is_fake.or_else(lambda x: False)
_saved_tensor_hooks = internals.saved_tensor_hooks.or_else(lambda ignore_tracing: None)
_dispatch_modes = internals.dispatch_mode_count.or_else(int)
in_func_transform = internals.in_func_transform.or_else(bool)
function_modes = internals.function_modes.or_else(list)

# The kinds of watcher. Each caller of `why_watched` names those that it cannot serve.
FUNCTION_MODES, DISPATCH_MODES, TRANSFORMS, HOOKS, RECORDING, OFFLOADING, USER_CODE = (1 << bit for bit in range(7))
ANY_MODE = FUNCTION_MODES | DISPATCH_MODES | TRANSFORMS


def why_watched(kinds: int, modules: Sequence[nn.Module] = ()) -> str | None:
    """The first watcher of these kinds on this thread's calls or on `modules`, with a remedy. None if there is none."""
    if kinds & FUNCTION_MODES:
        for mode in function_modes():
            # torch's own modes set a default device, or trace.
            if not type(mode).__module__.startswith(("torch.", "vitops.")):
                return f"the function mode {type(mode).__name__} is active: call the model outside it"
    if kinds & DISPATCH_MODES and _dispatch_modes():
        return "a dispatch mode, such as FlopCounterMode, is active: call the model outside it"
    if kinds & TRANSFORMS and (in_func_transform() or internals.in_forward_mode()):
        return "a torch.func transform or forward-mode AD is active: call the model outside it"
    try:
        if kinds & HOOKS and _has_global_hooks():
            return "there are global module hooks: remove them"
        for hook in internals.hooks_of(*modules) if kinds & (HOOKS | RECORDING) else ():
            if not transformers_internals.is_output_hook(hook):
                return "there are hooks inside it: put them on the block itself, or remove them"
            if kinds & RECORDING and transformers_internals.has_outputs_to_record(hook):
                return "outputs from inside the blocks were asked for: leave out output_attentions and its like"
    except MissingNameError as error:
        return str(error)
    if kinds & OFFLOADING and transformers_internals.are_any_offloaded(modules):
        return "its weights are offloaded: load them onto one device"
    for module in modules if kinds & USER_CODE else ():
        if not is_library_code(type(module).forward) or ("forward" in module.__dict__ and is_wrapped(module)):
            return f"{type(module).__name__}.forward is not its library's own"
    return None


@torch.compiler.assume_constant_result
def _has_global_hooks() -> bool:
    return internals.has_global_hooks()


def is_wrapped(module: nn.Module) -> bool:
    """Whether a user's code stands in the place of `forward`. The hook that `device_map` adds does not count."""
    is_hooked = transformers_internals.BENEATH_DEVICE_HOOK in module.__dict__ and not overrides.is_ours(module.forward)
    return overrides.has_foreign_forward(module) or (
        is_hooked and not transformers_internals.only_moves_tensors(module)
    )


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
