"""The `vitops` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import io
import sys
from collections.abc import Sequence
from types import ModuleType

from vitops._internals.private import MissingNameError
from vitops.cli import bench, check, demo, info, opcheck, tune
from vitops.cli.errors import UsageError
from vitops.cli.memory import within_the_memory

_COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "info": info,
    "check": check,
    "opcheck": opcheck,
    "bench": bench,
    "tune": tune,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vitops", description="Attention and rotary ops for packed vision towers.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # An abbreviated option would stop working once another with the same start was added.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for a file name that is not UTF-8
    arguments = make_parser().parse_args(argv)
    try:
        with within_the_memory():
            return int(_COMMANDS[arguments.command].run(arguments))
    except (UsageError, MissingNameError) as error:
        print(f"vitops {arguments.command}: {error}", file=sys.stderr)
        return 2
