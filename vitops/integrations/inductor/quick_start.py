"""Settings under which a block's first call is shorter. None of them changes the code that runs."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vitops._internals import torch as internals


def inductor_settings() -> dict[str, Any]:
    """Each gives way to the user's own environment variable.

    The cache keys of a graph and of its kernels hold them, so none may depend on what the process compiled before.
    """
    settings = {}
    # Inductor builds a probe for each set of vector instructions, at 3 s each. On x86 any compiler passes them.
    if platform.machine() == "x86_64" and "TORCHINDUCTOR_VEC_ISA_OK" not in os.environ:
        settings["cpp.vec_isa_ok"] = True
    # To precompile its header takes as long as that saves on five kernels. In inference a block has two or three.
    if not torch.is_grad_enabled() and "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS" not in os.environ:
        settings["cpp_cache_precompile_headers"] = False
    known = internals.list_options.or_else(list)()
    return {name: value for name, value in settings.items() if name in known}


@contextmanager
def without_collecting_garbage() -> Iterator[None]:
    """To import the compiler and trace makes a million objects, and Python would walk them all again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
