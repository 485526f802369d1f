"""Work that must leave the caller's thread as it was."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

_work = threading.local()


def on_its_own_thread(function: Callable[..., Result], *args: Any) -> Result:
    """OpenMP's pool then ends with the work. One that lives on in the caller's thread would hang a forked child.

    The caller's grad mode, autocast, default device and function modes do not reach the work either.
    """
    is_over = threading.Event()
    with ThreadPoolExecutor(1, "vitops", setattr, (_work, "is_over", is_over)) as pool:
        try:
            return pool.submit(function, *args).result()
        finally:
            is_over.set()


def stop_if_abandoned() -> None:
    """Long work calls this between its steps, since Ctrl-C reaches only the thread that waits for it."""
    if hasattr(_work, "is_over") and _work.is_over.is_set():
        raise KeyboardInterrupt
