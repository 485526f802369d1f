"""Work that must leave the caller's thread as it was."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any, TypeVar

Result = TypeVar("Result")

_PATIENCE = 1.0  # seconds, since a thread that started meanwhile may be someone else's, and live on

_work = threading.local()


def on_its_own_thread(function: Callable[..., Result], *args: Any) -> Result:
    """OpenMP's pool then ends with the work. One that lives on in the caller's thread would hang a forked child.

    The caller's grad mode, autocast, default device and function modes do not reach the work either.
    """
    is_over, before = threading.Event(), _native_threads()
    pool = ThreadPoolExecutor(1, "vitops", setattr, (_work, "is_over", is_over))
    try:
        return pool.submit(function, *args).result()
    finally:
        is_over.set()
        pool.shutdown()
        # A thread that Python has joined may still hold a lock of MKL's as it ends, and a fork would copy it locked.
        ending, deadline = _native_threads() - before, time.monotonic() + _PATIENCE
        while ending & _native_threads() and time.monotonic() < deadline:
            time.sleep(1e-4)


def _native_threads() -> set[str]:
    return set(glob("/proc/self/task/*"))


def stop_if_abandoned() -> None:
    """Long work calls this between its steps, since Ctrl-C reaches only the thread that waits for it."""
    if hasattr(_work, "is_over") and _work.is_over.is_set():
        raise KeyboardInterrupt
