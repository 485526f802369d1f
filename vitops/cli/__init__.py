"""The `vitops` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`.

`vitops run` has `main(words)` in place of the second, since it reads its own command line.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from vitops._internals.private import MissingNameError
from vitops.cli.errors import UsageError

# They are imported at need, so that `vitops run` does not load what the others need ahead of a user's script.
_COMMANDS = "demo", "info", "check", "opcheck", "bench", "tune", "describe", "run"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vitops", description="Attention and rotary ops for packed vision towers.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        # An abbreviated option would stop working once another with the same start was added.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    command = list(sys.argv[1:] if argv is None else argv)
    if command[:1] == ["run"]:  # Nothing below may touch a user's script.
        from vitops.cli import run

        return run.main(command[1:])
    from vitops.cli.memory import within_the_memory

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for a file name that is not UTF-8
    arguments = make_parser().parse_args(argv)
    try:
        with within_the_memory():
            return int(import_module(f"{__name__}.{arguments.command}").run(arguments))
    except (UsageError, MissingNameError) as error:
        print(f"vitops {arguments.command}: {error}", file=sys.stderr)
        return 2
