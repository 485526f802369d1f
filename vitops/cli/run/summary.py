"""The line for each model that `vitops run` prints at exit."""

import atexit
import os
import sys
from collections import Counter, defaultdict
from contextlib import suppress

from vitops.integrations.loading import loaders, quietly


def print_at_exit() -> None:
    """Exit handlers run after threads have ended, and the first to be registered runs last."""
    outcomes: list[quietly.Outcome] = []
    quietly.listeners.append(outcomes.append)
    atexit.register(_print, outcomes, os.getpid())


def line_for(outcome: quietly.Outcome) -> str:
    """Encoders that fared alike are named together."""
    from vitops.integrations.records import NOT_COMPILED, grouped  # This imports Dynamo.

    if outcome.why_not:
        return f"{outcome.title}: runs as it is, because {outcome.why_not}"
    paths, records = defaultdict(list), outcome.records.values()
    for path, record in outcome.records.items():
        for blocks, text in grouped(record.accounts).items():
            paths[blocks, text.removesuffix(f"; {NOT_COMPILED}").replace("; ", ", ")].append(path or "the model")
    parts = [f"{blocks} of {', '.join(each)}: {text}" for (blocks, text), each in paths.items()]
    parts += [outcome.int8] if outcome.int8 else ["faster linear layers"] * any(each.linear_layers for each in records)
    parts += dict.fromkeys(text for each in records for text in each.warnings())
    return f"{outcome.title}: {'; '.join(parts)}"


def _print(outcomes: list[quietly.Outcome], process: int) -> None:
    if os.getpid() != process:  # A forked child has inherited this handler.
        return
    counts = Counter(map(line_for, outcomes))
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
