"""What is watching a pass, and so whether a tensor's values can be read."""

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vitops._internals import torch as internals
from vitops._internals import transformers as transformers_internals

_is_fake = internals.is_fake.or_else(lambda x: False)
in_func_transform = internals.in_func_transform.or_else(bool)
dispatch_modes = internals.dispatch_mode_count.or_else(int)
collector = transformers_internals.collector.or_else(None)


def is_traced(x: Tensor) -> bool:
    # Not `is_compiling`, which is also true while another thread compiles.
    if torch.compiler.is_dynamo_compiling():
        return True
    return x.is_meta or (type(x) is not Tensor and _is_fake(x)) or torch.jit.is_tracing() or bool(get_proxy_mode())


def is_readable(x: Tensor) -> bool:
    """A tracer would freeze what we read into its graph, and the capture of a CUDA graph allows no read."""
    return not is_traced(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


class Recording:
    """What transformers' output hooks record of one tower."""

    _was_inside_blocks = False

    def is_inside_blocks(self, module: nn.Module) -> bool:
        """A checkpoint recomputes a block after its pass has ended, and must take the path that the pass took."""
        if collector is None:
            return True
        if torch.compiler.is_dynamo_compiling():
            return transformers_internals.records_inside_blocks(collector)
        if collector.get() is None:
            return self._was_inside_blocks and module.training
        self._was_inside_blocks = transformers_internals.records_inside_blocks(collector)
        return self._was_inside_blocks
