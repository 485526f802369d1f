"""Time to the first token of an A4 page in a vLLM server, with granite-docling: plain, with the plugin, and in int8."""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

from rich.console import Console
from rich.table import Table

from tools.vllm_engine import INT8, serving
from vitops.cli.demo.page import typeset_page

SETTINGS = {"plain": ((), {}), "VITOPS_VLLM=1": ((), {"VITOPS_VLLM": "1"}), " ".join(INT8): (INT8, {})}


def first_tokens(runs, options, environment):
    """The servers take turns, so that a change in the machine's load meets them all."""
    page, seconds = typeset_page().image, {name: [] for name in SETTINGS}
    with ExitStack() as servers:
        engines = {
            name: servers.enter_context(serving(*options, *own, **environment, **variables))
            for name, (own, variables) in SETTINGS.items()
        }
        for run in range(runs + 1):
            page.putpixel((0, 0), (run, 0, 0))  # vLLM keeps the features of a picture that it has seen.
            for name, engine in engines.items():
                seconds[name].append(engine.read(page, max_tokens=1)[1])
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `vllm serve`.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", default="1")
    parser.add_argument(
        "--zentorch", metavar="FOLDER", help="where it is installed, to time each setting beside it too"
    )
    arguments, options = parser.parse_known_args()
    columns = {"vLLM": {}}
    if arguments.zentorch:
        columns["with zentorch"] = {"PYTHONPATH": os.pathsep.join([arguments.zentorch, os.getcwd()])}
        # vLLM goes on without it, and says nothing, if it cannot be imported.
        subprocess.run([sys.executable, "-c", "import zentorch"], env=os.environ | columns["with zentorch"], check=True)
    threads = {"OMP_NUM_THREADS": arguments.threads}
    results = [first_tokens(arguments.runs, options, each | threads) for each in columns.values()]
    table = Table("seconds, and speed over plain", *columns)
    for name in SETTINGS:
        table.add_row(name, *(f"{each[name]:.2f}, {each['plain'] / each[name]:.2f}x" for each in results))
    Console().print(table)


if __name__ == "__main__":
    main()
