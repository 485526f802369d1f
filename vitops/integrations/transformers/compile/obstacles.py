"""What would make a compiled block wrong, or fail, with no error from the compiler."""

from torch import nn

from vitops._internals import torch as torch_internals
from vitops._internals import transformers as internals
from vitops._internals.private import MissingNameError
from vitops.integrations.transformers import overrides
from vitops.integrations.transformers.parts.attention import Attention, Patched
from vitops.integrations.transformers.tracing import Recording, collector, dispatch_modes, in_func_transform


def in_the_process(block: nn.Module, recording: Recording) -> str | None:
    if dispatch_modes():
        return "a dispatch mode, such as FlopCounterMode, is active"
    if in_func_transform():
        return "a torch.func transform is active"
    if collector and recording.is_inside_blocks(block):
        return "outputs from inside the blocks were asked for"
    return None


def in_the_block(block: nn.Module, attention: Attention) -> str | None:
    module = getattr(block, attention.name, block)
    if not isinstance(overrides.state_of(module), Patched):
        return f"{type(module).__name__}.forward is not transformers' own"
    try:
        if torch_internals.has_global_hooks():
            return "there are global module hooks"
        for module in torch_internals.modules_inside(block):
            # Dynamo does not guard on hooks, so the block would run another block's graph without them.
            if (hooks := torch_internals.hooks_of(module)) and not all(map(internals.is_output_hook, hooks)):
                return "there are hooks inside it"
            if hooks and not collector:
                return internals.collector.why_missing()
            if internals.is_offloaded(module):
                return "its weights are offloaded"
    except MissingNameError as error:
        return str(error)
    return None
