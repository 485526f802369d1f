"""Time what a call costs the host, as ratios within one run. It needs no GPU, and measures none."""

import argparse
import copy
from collections.abc import Callable
from statistics import median
from timeit import timeit

import torch
from rich.console import Console
from rich.table import Table

import vitops
from tools.stand_in_gpu import stand_in_gpu
from vitops.kernels.known_offsets import known_offsets

Row = tuple[str, float, float]  # what, our seconds, the yardstick's seconds
_ROUNDS = 41


def in_turns(ours: Callable[[], object], yardstick: Callable[[], object], calls: int) -> tuple[float, float]:
    ours(), yardstick()
    rounds = [(timeit(ours, number=calls), timeit(yardstick, number=calls)) for _ in range(_ROUNDS)]
    return median(each for each, _ in rounds) / calls, median(each for _, each in rounds) / calls


def triton_launches() -> list[Row]:
    """With a tower's offsets. The allocator is the CPU's, and no device is selected."""
    q, k, v = torch.zeros(128, 3, 2, 80, dtype=torch.bfloat16).unbind(1)
    (cos, sin), a, rows = torch.zeros(2, 128, 40), torch.ones(4), []
    with stand_in_gpu():
        for name, values in (("windows", [0, 64, 128]), ("a long segment", [0, 128])):
            arguments = q, k, v, cos, sin, known_offsets(values, q.device)
            assert vitops.explain(vitops.rotary_attention, *arguments).backend == "triton"
            times = in_turns(lambda arguments=arguments: vitops.rotary_attention(*arguments), lambda: a + a, 300)
            rows.append((f"rotary_attention on triton, {name}; a + a", *times))
    return rows


def one_token_rotary() -> list[Row]:
    x, (cos, sin) = torch.randn(1, 16, 80), torch.randn(2, 1, 40)

    def formula() -> torch.Tensor:
        first, second = x.chunk(2, dim=-1)
        c, s = cos.unsqueeze(1), sin.unsqueeze(1)
        return torch.cat([first * c - second * s, second * c + first * s], dim=-1)

    torch.testing.assert_close(vitops.rotary(x, cos, sin), formula())
    return [("rotary of one token; the formula", *in_turns(lambda: vitops.rotary(x, cos, sin), formula, 300))]


def thin_tower() -> list[Row]:
    from vitops.cli.towers import random_inputs, tiny_tower

    sizes = {"depth": 32, "hidden_size": 32, "intermediate_size": 32, "fullatt_block_indexes": [7, 15, 23, 31]}
    stock = tiny_tower(**sizes)
    ours, inputs = vitops.compile(copy.deepcopy(stock)), random_inputs(stock, [(1, 4, 4)])
    torch.testing.assert_close(ours(*inputs).pooler_output, stock(*inputs).pooler_output, atol=1e-3, rtol=1e-3)
    return [
        ("32 compiled layers, 32 wide, 16 patches; stock", *in_turns(lambda: ours(*inputs), lambda: stock(*inputs), 5))
    ]


# The launches come first: Inductor imports Triton, which must find the stand-in driver.
WORKS = {"triton": triton_launches, "rotary": one_token_rotary, "tower": thin_tower}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.host_time", description=__doc__)
    parser.add_argument("--work", action="append", choices=WORKS, help="default: all")
    wanted = parser.parse_args().work or WORKS
    torch.set_num_threads(1)
    table = Table("ours; the yardstick", "ours, µs", "yardstick, µs", "time, as a multiple", "speed, as a multiple")
    for name, ours, yardstick in [row for name, work in WORKS.items() if name in wanted for row in work()]:
        table.add_row(name, *(f"{x:.2f}" for x in (ours * 1e6, yardstick * 1e6, ours / yardstick, yardstick / ours)))
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
