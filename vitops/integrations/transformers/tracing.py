"""Whether a tensor's values can be read."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from vitops._internals import torch as internals

_is_fake = internals.is_fake.or_else(lambda x: False)


def is_traced(x: Tensor) -> bool:
    # Not `is_compiling`, which is also true while another thread compiles.
    if torch.compiler.is_dynamo_compiling():
        return True
    return x.is_meta or (type(x) is not Tensor and _is_fake(x)) or torch.jit.is_tracing() or bool(get_proxy_mode())


def is_readable(x: Tensor) -> bool:
    """A tracer would freeze what we read into its graph, and the capture of a CUDA graph allows no read."""
    return not is_traced(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
