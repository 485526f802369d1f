"""Gives a script the modules that `python` would give it, although torch and vitops have loaded theirs first.

A loaded module that would hide one of the script's, such as a `random.py` beside it, is taken out of `sys.modules`.
Code that has imported it keeps it. What vitops imports later must not get the script's module either, so it gets the
one that was set aside. No finder is asked for a module that is loaded, so all this stands in for `__import__`.
"""

import builtins
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

# Unless it was told not to, Python has put the folder of the program first in `sys.path`.
FIRST_FOLDERS = 0 if sys.flags.isolated or getattr(sys.flags, "safe_path", False) else 1


def watch(our_path: list[str], on_torch: Callable[[], None]) -> None:
    """`our_path` is `sys.path` as it was before the script's folder went into it.

    The script may change the path until it imports torch, which under `python` would load these modules too. Then
    `__import__` is restored, unless a module was set aside.
    """
    stock, modules, is_waiting = builtins.__import__, _Modules(our_path), True
    modules.give_way()

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        nonlocal is_waiting
        top = _top(name if level == 0 else (globals or {}).get("__package__") or "")
        if is_waiting:
            modules.give_way()
            modules.unclaimed.discard(top)
            if top == "torch" and level == 0:
                is_waiting = False
                if builtins.__import__ is import_ and not modules.aside:
                    builtins.__import__ = stock
                on_torch()
        try:
            if top in modules.aside and modules.is_import_ours():
                with modules.ours(top):
                    return stock(name, globals, locals, fromlist, level)
            return stock(name, globals, locals, fromlist, level)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # This leaves our frame out.
            raise

    builtins.__import__ = import_


class _Modules:
    def __init__(self, our_path: list[str]) -> None:
        loaded = list(sys.modules)
        # Python's own start ends with one of these two. What it has loaded by then hides a script's modules anyway.
        start = max(loaded.index(each) for each in ("site", "__main__") if each in loaded) + 1
        names = {*map(_top, loaded), *sys.stdlib_module_names} - set(loaded[:start])
        # A second copy of vitops could not define its ops.
        self.unclaimed = names - {"vitops", "__mp_main__"}
        self.aside: dict[str, dict[str, ModuleType]] = {}  # by top-level name, with their submodules
        self._libraries = our_path[FIRST_FOLDERS:]
        self._path = self._libraries
        self._launch_folder = our_path[:FIRST_FOLDERS]  # `python -m vitops` may have loaded modules from there.
        self._folders = [os.path.abspath(each) for each in sys.path if each not in self._libraries]
        self._lock = threading.RLock()

    def give_way(self) -> None:
        """Set aside each of our modules for which `sys.path` now gives another."""
        if sys.path == self._path:
            return
        added = [each for each in sys.path if each not in self._path]
        self._path = sys.path.copy()
        for name in self.unclaimed - self.aside.keys():
            if PathFinder.find_spec(name, added + self._launch_folder):
                ours = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name, self._libraries)
                specs = (each.find_spec(name, None) for each in sys.meta_path if hasattr(each, "find_spec"))
                found = next(filter(None, specs), None)
                if ours and found and _file(ours) != _file(found):
                    self.aside[name] = _take(name)

    def is_import_ours(self) -> bool:
        """Whether vitops is nearer on the stack than the script's own code is."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            name, file = frame.f_globals.get("__name__") or "", frame.f_code.co_filename
            if _top(name) == "vitops":
                if not name.startswith(("vitops.cli", "vitops._internals.python")):  # These only start the script.
                    return True
            elif name == "__main__" or file.startswith(tuple(os.path.join(each, _top(name)) for each in self._folders)):
                break
        return False

    @contextmanager
    def ours(self, name: str) -> Iterator[None]:
        """Put our module in the place of the script's, for one import."""
        with self._lock:
            if (modules := self.aside.pop(name, None)) is None:  # It is in place, and is importing its own parts.
                yield
                return
            scripts = _take(name)
            sys.modules.update(modules)
            try:
                if not modules and (spec := PathFinder.find_spec(name, self._libraries)) and spec.loader:
                    sys.modules[name] = module_from_spec(spec)
                    spec.loader.exec_module(sys.modules[name])
                yield
            finally:
                self.aside[name] = _take(name)
                sys.modules.update(scripts)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _file(spec: ModuleSpec) -> str | None:
    return os.path.realpath(spec.origin) if spec.origin and spec.has_location else spec.origin


def _take(name: str) -> dict[str, ModuleType]:
    return {each: sys.modules.pop(each) for each in list(sys.modules) if _top(each) == name}
