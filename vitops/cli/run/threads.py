"""Honours a number of threads that a script sets before it imports torch, although torch is loaded by then."""

import builtins
import os
from typing import Any

import torch

_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")  # torch goes by the first of these that is set.


def set_when_torch_is_imported() -> None:
    """No finder is asked for a module that is loaded, so until then this stands in for `__import__`."""
    stock, at_start, is_waiting = builtins.__import__, _wanted(), True

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        nonlocal is_waiting
        if is_waiting and level == 0 and name.partition(".")[0] == "torch":
            is_waiting = False
            if builtins.__import__ is import_:
                builtins.__import__ = stock
            if (count := _wanted()) and count != at_start:
                torch.set_num_threads(min(count, os.cpu_count() or count))
        try:
            return stock(name, globals, locals, fromlist, level)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # This leaves our frame out.
            raise

    builtins.__import__ = import_


def _wanted() -> int | None:
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in _VARIABLES)
    return next((int(each) for each in values if each.isdecimal() and int(each)), None)
