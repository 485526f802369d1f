"""Runs a script or a module in this process as `python` would have."""

import builtins
import marshal
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from importlib.util import MAGIC_NUMBER
from types import ModuleType, TracebackType
from typing import Any

from vitops._internals.python import run_as_main
from vitops.cli.run.imports import FIRST_FOLDERS

_BYTECODE_HEADER = 16  # bytes


def prepare(target: str, arguments: list[str], *, is_module: bool) -> Callable[[], None]:
    """Set `sys.argv`, `sys.path` and `__main__`, and return what starts the program. It raises `OSError` for a file."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter, __annotations__={})
    is_here = target == "." and sys.version_info >= (3, 11)  # Python 3.10 keeps the dot in the path.
    path = os.getcwd() if is_here else os.path.join(os.getcwd(), target)
    is_archive = not is_module and target != "-" and pkgutil.get_importer(path) is not None
    if is_module:
        folder, start = os.getcwd(), partial(run_as_main, target, sets_argv=True)
    elif is_archive:
        folder, start = path, partial(run_as_main, "__main__", sets_argv=False)
    elif target == "-":
        folder, start = "", partial(_execute, sys.stdin.buffer.read(), "<stdin>", main)
    else:
        with open(path, "rb") as file:
            content = file.read()
        loader = SourcelessFileLoader if content.startswith(MAGIC_NUMBER) else SourceFileLoader
        main.__loader__ = loader("__main__", path)
        folder, start = os.path.dirname(os.path.realpath(path)), partial(_execute, content, path, main)
    sys.path[:FIRST_FOLDERS] = [folder] if FIRST_FOLDERS or is_archive else []
    sys.argv = ["-m" if is_module else target, *arguments]
    # multiprocessing looks under the second name for the classes of the objects that a spawned process sends back.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return start


def run(start: Callable[[], None]) -> None:
    """An uncaught error goes on to Python, which alone can end as for Ctrl-C. It is shown without our frames."""
    try:
        start()
    except BaseException as error:
        if not isinstance(error, SystemExit):
            sys.excepthook = partial(_show, sys.excepthook, _after_our_frames(error.__traceback__))
        raise


def _execute(content: bytes, path: str, main: ModuleType) -> None:
    vars(main).update(__file__=path, __cached__=None)
    is_bytecode = content.startswith(MAGIC_NUMBER)
    code = (
        marshal.loads(content[_BYTECODE_HEADER:]) if is_bytecode else compile(content, path, "exec", dont_inherit=True)
    )
    exec(code, vars(main))


def _after_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, run_as_main.__module__):
        traceback = traceback.tb_next
    return traceback


def _show(hook: Any, traceback: TracebackType | None, kind: type, error: BaseException, _: object) -> None:
    sys.excepthook, sys.last_traceback = hook, traceback
    hook(kind, error.with_traceback(traceback), traceback)
