"""What the compiler makes of a row of the Triton tile table, and of its neighbours, for a GPU that is not here."""

import argparse
from unittest.mock import patch

import torch
from rich.console import Console
from rich.table import Table
from triton.errors import TritonError

from tools.triton_compile import SHARED_MEMORY, compile_all
from vitops.cli.options import DTYPES, count_up_to
from vitops.cli.tune.tiles import neighbours, spelled
from vitops.kernels.choice import tiles
from vitops.kernels.triton import MAX_HEAD_SIZE
from vitops.kernels.triton.interpreter import is_interpreted


def survey(kernel: str, target: str, dtype: torch.dtype, head_size: int, tries: int) -> Table:
    table = Table(kernel, "registers", "spilled bytes", "shared KB", "fits")
    row = tiles.key(target, dtype, head_size)
    present = getattr(tiles.TABLE[row], kernel)
    for tile in [present, *neighbours(kernel, present, target)][:tries]:
        try:
            with patch.dict(tiles.TABLE, {row: tiles.TABLE[row]._replace(**{kernel: tile})}):
                # Of the two short kernels, the last is the fused one.
                used = compile_all(target, dtype, head_size, only=f"{kernel}_kernel")[-1]
        except TritonError:
            table.add_row(spelled(tile), "does not compile")
        else:
            figures = used.registers, used.spilled, used.shared_memory // 1024, used.fits(target)
            table.add_row(spelled(tile), *map(str, figures))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.survey_tiles", description=__doc__)
    parser.add_argument("target", choices=SHARED_MEMORY)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--head-size", type=count_up_to(MAX_HEAD_SIZE), default=80)
    parser.add_argument("--kernels", nargs="+", choices=tiles.Tiles._fields, default=tiles.Tiles._fields)
    parser.add_argument("--tries", type=count_up_to(1000), default=25, help="the most tiles for each kernel")
    options = parser.parse_args()
    if is_interpreted():
        parser.error("this compiles, so TRITON_INTERPRET must not be set")
    for kernel in options.kernels:
        Console().print(survey(kernel, options.target, DTYPES[options.dtype], options.head_size, options.tries))


if __name__ == "__main__":
    main()
