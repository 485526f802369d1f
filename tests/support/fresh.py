"""Run code in a process that has imported torch and nothing of ours.

The processes are forked from one server, so that they do not each spend seconds on importing torch and on exiting.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TIME_LIMIT = 600

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


def worker(**variables):
    """A pool of one process. A variable that is None is unset."""
    return ProcessPoolExecutor(1, _CONTEXT, _prepare, (os.environ | variables,))


def output_of(script, *arguments, path=(), **variables):
    """What the script prints. `path` goes first in `sys.path`, and a variable that is None is unset."""
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "stdout"), Path(folder, "stderr")
        process = _CONTEXT.Process(target=_run, args=(script, arguments, path, os.environ | variables, logs))
        process.start()
        try:
            process.join(TIME_LIMIT)
        finally:
            process.kill()
        printed, errors = (log.read_text() for log in logs)
    assert process.exitcode == 0, printed + errors
    return printed


def _prepare(environment):
    assert "vitops" not in sys.modules
    gc.freeze()
    gc.set_threshold(50_000)
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if value is not None})


def _run(script, arguments, path, environment, logs):
    for descriptor, log in enumerate(logs, 1):
        with log.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    _prepare(environment)
    sys.argv[1:], sys.path[:0] = map(str, arguments), map(str, path)
    exec(script, {"__name__": "__main__"})
