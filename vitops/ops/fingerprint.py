"""Puts this copy of vitops into the keys of Inductor's disk cache, which know an op by its name alone.

A cached graph holds what the fakes, the derivatives and the passes made of it, so any change of the source counts.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from vitops._internals.torch import CACHE_KEYS, inductor_cache_keys, inductor_config


@cache
def fingerprint() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def as_option() -> dict[str, Any]:
    """Inductor's option for the versions of other libraries' functions: its present entries, and ours."""
    if inductor_cache_keys.or_else(None) is None:
        return {}
    return {CACHE_KEYS: getattr(inductor_config.get(), CACHE_KEYS) | {"vitops": fingerprint()}}


def for_one_compile() -> AbstractContextManager[Any]:
    """Inside this the fakes find the entry made, so the option is afterwards as it was."""
    return inductor_config.get().patch(option) if (option := as_option()) else nullcontext()  # type: ignore[no-any-return]


def register_if_compiling() -> None:
    """Called by every fake, which Dynamo runs before the cache is asked. It serves plain `torch.compile`."""
    for name, entries in as_option().items() if "torch._dynamo" in sys.modules else ():
        if getattr(inductor_config.get(), name) != entries:
            setattr(inductor_config.get(), name, entries)
