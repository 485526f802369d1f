"""Run a Python script, and patch each model that it loads through transformers or timm."""

import argparse
import sys
from collections.abc import Sequence

from vitops.cli.run import imports, program, summary, threads
from vitops.integrations.loading.api import enable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "vitops run [-h] [--compile] [--int8] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--compile", action="store_true", help="compile the models too, which pays only in a long job")
    parser.add_argument("--int8", action="store_true", help="make their blocks int8, which changes the answers")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("target", metavar="SCRIPT", help="a file, a folder or zip with a __main__.py, or - for stdin")
    parser.add_argument("rest", metavar="ARGS", nargs="*", default=[], help="these go to the script as they are")


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="vitops run", description=__doc__, allow_abbrev=False)
    add_arguments(parser)
    ours, rest = _split(words)
    arguments = parser.parse_args(ours)
    our_path = sys.path.copy()
    try:
        start = program.prepare(arguments.target, rest, is_module=arguments.is_module)
    except OSError as error:
        parser.exit(2, f"vitops run: can't open file {error.filename!r}: [Errno {error.errno}] {error.strerror}\n")
    summary.print_at_exit()
    enable(arguments.compile, arguments.int8)
    imports.watch(our_path, on_torch=threads.setter())
    program.run(start)
    return 0


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words up to the script's name, and those after it. argparse would drop a `--` from the second."""
    for index, word in enumerate(words):
        before, after = list(words[:index]), list(words[index + 1 :])
        if word == "-" or not word.startswith("-") or before[-1:] == ["--"]:
            return [*before, word], after
        if word.startswith("-m") and word != "-m":
            return [*before, "-m", word[2:]], after
    return list(words), []
