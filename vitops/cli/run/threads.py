"""Honours a number of threads that a script sets before it imports torch, although torch is loaded by then."""

import os
from collections.abc import Callable

import torch

_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # torch goes by the first of these that is set.


def setter() -> Callable[[], None]:
    """Returns the function to call when the script imports torch."""
    at_start = _wanted()

    def set_threads() -> None:
        if (count := _wanted()) and count != at_start:
            torch.set_num_threads(min(count, os.cpu_count() or count))

    return set_threads


def _wanted() -> int | None:
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES)
    return next((int(each) for each in values if each.isdecimal() and int(each)), None)
