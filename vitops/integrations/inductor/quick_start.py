"""Settings under which a block's first call is shorter. None of them changes the code that runs."""

import gc
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import Thread
from typing import Any

import torch
from torch import nn

from vitops._internals import torch as internals

# To precompile Inductor's header takes as long as that saves on five kernels. In inference a block has two or three.
_FEW_KINDS = 2


@cache
def load_inductor() -> Callable[[], None]:
    """Import it, and return a function that waits for the hash of Triton, which every cache key asks for.

    That hash reads up to 500 MB, mostly without the GIL, so a thread works it out during the import and the trace.
    """
    hashing = Thread(target=_call_quietly, args=[internals.triton_key.or_else(bool)], name="vitops-hash-triton")
    _call_quietly(hashing.start)
    internals.import_inductor()
    # This moves all objects to the oldest generation, which the collection that ends Dynamo's trace does not walk.
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
    return lambda: hashing.join() if hashing.is_alive() else None


def _call_quietly(function: Callable[[], Any]) -> None:
    with suppress(Exception):  # Inductor then works out the hash itself, if it has Triton.
        function()


def are_few_kinds(parts: Iterable[nn.Module]) -> bool:
    """Each stage of an encoder such as Swin has its own widths, and so its own kernels."""
    return len({(type(each), *(x.shape for x in each.parameters())) for each in parts}) <= _FEW_KINDS


def inductor_settings(has_few_kinds: bool) -> dict[str, Any]:
    """Each gives way to the user's own environment variable.

    The cache keys of a graph and of its kernels hold them, so none may depend on what the process compiled before.
    """
    settings = {}
    # Inductor builds a probe for each set of vector instructions, at 3 s each. On x86 any compiler passes them.
    if platform.machine() == "x86_64" and "TORCHINDUCTOR_VEC_ISA_OK" not in os.environ:
        settings["cpp.vec_isa_ok"] = True
    if has_few_kinds and not torch.is_grad_enabled() and "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS" not in os.environ:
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
