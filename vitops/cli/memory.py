"""Running out of memory ends a command with a message."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vitops.cli.errors import UsageError, first_line


@contextmanager
def within_the_memory() -> Iterator[None]:
    """Linux grants more memory than it has, and then kills the process. Under a limit the allocation fails instead."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if limits[0] == resource.RLIM_INFINITY and not torch.accelerator.is_available():  # whose drivers map far more
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_DATA, (installed, limits[1]))
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(f"these sizes need more memory than there is: {first_line(error)}") from error
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
