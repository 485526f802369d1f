"""The line for each model that `vitops run` prints at exit."""

import atexit
import os
import sys
from collections import Counter, defaultdict
from contextlib import suppress

from vitops.integrations.api import describe
from vitops.integrations.loading import loaders, quietly


class _Entry:
    """It is written when the model is loaded and holds no module, since the model may be freed long before exit."""

    def __init__(self, outcome: quietly.Outcome) -> None:
        kind = type(outcome.model).__name__
        self._title = f"{outcome.name} ({kind})" if outcome.name else kind
        self._notices = outcome.notices
        try:
            self._account = (
                f"runs as it is, because {outcome.why_not}" if outcome.why_not else _shorten(describe(outcome.model))
            )
        except Exception as error:  # A summary is not worth the script's failure.
            self._account = f"patched, but cannot be described ({type(error).__name__})"

    def line(self) -> str:
        given = (f"{effect}, because {cause}" for each in self._notices for cause, effect in each.given.copy().items())
        return "; ".join([f"{self._title}: {self._account}", *dict.fromkeys(given)])


def print_at_exit() -> None:
    """Exit handlers run after threads have ended, and the first to be registered runs last."""
    entries: list[_Entry] = []
    quietly.listeners.append(lambda outcome: entries.append(_Entry(outcome)))
    atexit.register(_print, entries, os.getpid())


def _shorten(description: str) -> str:
    """What `describe` says of each encoder's blocks, on one line. Encoders that fared alike are named together."""
    path, paths = "", defaultdict(list)
    for line in description.splitlines():
        subject, _, status = line.partition(": ")
        if not line.startswith(" "):
            path = subject
        elif subject.lstrip().startswith("block"):
            paths[subject.strip(), status.replace("; not compiled", "").replace("; ", ", ")].append(path)
    parts = [f"{blocks} of {', '.join(each)}: {status}" for (blocks, status), each in paths.items()]
    parts += ["faster linear layers"] * ("\n  linear layers: " in description)
    return "; ".join(parts) or "patched"


def _print(entries: list[_Entry], process: int) -> None:
    if os.getpid() != process:  # A forked child has inherited this handler.
        return
    counts = Counter(each.line() for each in entries)
    lines = [line if count == 1 else f"{line} (loaded {count} times)" for line, count in counts.items()]
    lines = lines or ["this process loaded no model through transformers or timm"]
    # The script may have closed or replaced either stream.
    with suppress(Exception):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        for line in filter(None, [*lines, loaders.why_timm_is_missed()]):
            text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
            if sys.__stderr__:
                print(f"vitops: {text}", file=sys.__stderr__, flush=True)
