"""What a grid's bias, a soft cap and ALiBi cost on one thread, as ratios to the same call with none.

python -m tools.scores_bench
"""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import torch
from rich.table import Table
from torch import Tensor

import vitops
from vitops.cli.options import DTYPES
from vitops.cli.output import plain_console

SIDE, HEADS, HEAD_SIZE = 64, 12, 64  # These are the sizes of a global layer of SAM-base.


def calls(dtype: torch.dtype) -> tuple[dict[str, Callable[[], Tensor]], list[Tensor]]:
    """Each call by name, and all that gets a gradient."""
    qkv = torch.randn(SIDE**2, 3, HEADS, HEAD_SIZE).to(dtype)
    q, k, v = (x.requires_grad_() for x in qkv.detach().unbind(1))
    rows, columns = (torch.randn(SIDE**2, HEADS, SIDE).to(dtype).requires_grad_() for _ in range(2))
    offsets, slopes = torch.tensor([0, SIDE**2]), 2 ** torch.linspace(-8 / HEADS, -8, HEADS)
    plain = partial(vitops.varlen_attention, q, k, v, offsets)
    named = {
        "none": plain,
        "grid bias": partial(vitops.grid_bias_attention, q, k, v, rows, columns, offsets),
        "soft cap": partial(plain, softcap=30.0),
        "ALiBi": partial(plain, alibi_slopes=slopes),
    }
    return named, [q, k, v, rows, columns]


def seconds(call: Callable[[], Tensor], leaves: list[Tensor]) -> tuple[float, float]:
    """Of the forward pass, and of both passes."""
    start = perf_counter()
    out = call()
    forward = perf_counter() - start
    torch.autograd.grad(out, leaves, out.detach(), allow_unused=True)
    return forward, perf_counter() - start


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: bfloat16 and float32")
    parser.add_argument("--runs", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    table = Table("dtype", "change", "forward, ms", "ratio", "with the backward, ms", "ratio", box=None)
    for dtype in arguments.dtype or ("bfloat16", "float32"):
        named, leaves = calls(DTYPES[dtype])
        # The calls take turns, and each is held against the plain one of its own round.
        _, *rounds = [{name: seconds(call, leaves) for name, call in named.items()} for _ in range(arguments.runs + 1)]
        for name in named:
            times = [median(each[name][part] for each in rounds) for part in (0, 1)]
            ratios = [median(each[name][part] / each["none"][part] for each in rounds) for part in (0, 1)]
            (forward, both), (forward_ratio, ratio) = times, ratios
            table.add_row(
                dtype, name, f"{forward * 1e3:.0f}", f"{forward_ratio:.2f}", f"{both * 1e3:.0f}", f"{ratio:.2f}"
            )
    plain_console().print(table)


if __name__ == "__main__":
    main()
