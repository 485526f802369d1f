"""What `vitops.split` gains, with one thread for each process and random weights.

python -m tools.split_bench
"""

import copy
import random
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from functools import partial
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist

import vitops
from vitops.cli import towers
from vitops.cli.bench import meters, tower
from vitops.cli.options import DTYPES
from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.split import balancing
from vitops.integrations.transformers.split.rules import proved_rules

CPU = torch.device("cpu")
FRAME = 32, 32  # These are patches.


def narrow_tower(dtype: torch.dtype) -> Any:
    """Half of Qwen2.5-VL-3B's width, and one block of each kind, so that a long video ends in a minute."""
    sizes = {"hidden_size": 640, "intermediate_size": 1712, "num_heads": 8, "out_hidden_size": 1024}
    return towers.tiny_tower(**sizes).to(dtype)


def in_turns(calls: Mapping[str, Callable[[], Any]], runs: int) -> dict[str, float]:
    """Median seconds, after one untimed round."""
    _, *rounds = [{name: meters.wall_seconds(call, CPU) for name, call in calls.items()} for _ in range(runs + 1)]
    return {name: median(each[name] for each in rounds) for name in calls}


def seconds_and_megabytes(call: Callable[[], Any]) -> tuple[float, float]:
    outputs: list[torch.Tensor] = []
    with meters.memory_growth(CPU) as growth:
        seconds = meters.wall_seconds(lambda: outputs.extend(call().values()), CPU)
        return seconds, ((growth() or 0) - sum(x.nbytes for x in outputs)) / 1e6


def video(dtype: torch.dtype) -> None:
    stock = narrow_tower(dtype)
    split, unsplit = vitops.compile(copy.deepcopy(stock)), tower.unsplit(copy.deepcopy(stock))
    short, long = (towers.random_inputs(stock, [(frames, *FRAME)]) for frames in (40, 400))
    times = in_turns({"split": partial(split, *short), "unsplit": partial(unsplit, *short)}, runs=5)
    gain = times["unsplit"] / times["split"]
    print(f"40,960 patches: {times['split']:.2f} s split, {gain:.2f} times as fast as unsplit")
    for name, model, inputs in (("unsplit", unsplit, short), ("split", split, short), ("split", split, long)):
        seconds, megabytes = seconds_and_megabytes(partial(model, *inputs))
        print(f"{len(inputs[0]):,} patches, {name}: {seconds:.2f} s, {megabytes:.0f} MB beyond the input and outputs")


def tiles(dtype: torch.dtype) -> None:
    stock = towers.random_tower_of_tiles(dtype, CPU)
    split, unsplit = vitops.compile(copy.deepcopy(stock)), tower.unsplit(copy.deepcopy(stock))
    page = torch.randn(13, 3, 512, 512).to(dtype)
    calls = {
        "13 single tiles": lambda: [split(tile) for tile in page.split(1)],
        "a page of 13, split": partial(split, page),
        "a page of 13, unsplit": partial(unsplit, page),
    }
    for name, seconds in in_turns(calls, runs=3).items():
        print(f"{name}: {seconds / len(page) * 1e3:.0f} ms a tile")


def _on_a_rank(rank: int, store: str, dtype: torch.dtype) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    alone = vitops.compile(narrow_tower(dtype))
    shared = vitops.split(copy.deepcopy(alone), group=dist.group.WORLD)
    clip, half = (towers.random_inputs(alone, [(frames, *FRAME)]) for frames in (16, 8))

    def together(call: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: (call(), dist.barrier())

    calls = {
        "one rank": together(lambda: rank or alone(*clip)),
        "two ranks": together(partial(shared, *clip)),
        "two separate processes, with half each": together(partial(alone, *half)),
    }
    with torch.no_grad():
        times = in_turns(calls, runs=5)
    for name, seconds in times.items() if rank == 0 else ():
        print(f"{name}: {seconds:.2f} s, {times['one rank'] / seconds:.2f} times one rank")
    dist.destroy_process_group()


def ranks(dtype: torch.dtype) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_a_rank, (f"{folder}/store", dtype), nprocs=2)


def mixed_input(count: int, seed: int) -> list[tuple[int, int]]:
    """The frames, and patches of a frame, of that many pages, photos and clips."""
    draw = random.Random(seed)
    kinds = [(1, 1, 70, 110), (1, 1, 16, 70), (4, 64, 16, 40)]  # These bound the frames and the sides of each.
    chosen = draw.choices(kinds, weights=(4, 4, 1), k=count)
    return [
        (draw.randint(fewest, most), 4 * draw.randint(low // 2, high // 2) * draw.randint(low // 2, high // 2))
        for fewest, most, low, high in chosen
    ]


def over_the_bound(costs: list[int], shares: list[list[int]], bound: float) -> float:
    return max(sum(costs[index] for index in share) for share in shares) / bound - 1


def balance(dtype: torch.dtype) -> None:
    with torch.device("meta"):
        rules = proved_rules(find_towers(towers.random_tower(towers.FULL_DEPTH, dtype, "meta"))[0])
    print("The busiest rank over the lower bound, as the mean and the worst of 10 inputs, at Qwen2.5-VL-3B's costs")
    for count, each in [(count, each) for count in (8, 64, 512) for each in (1, 2, 4, 16)]:
        excess: dict[str, list[float]] = {"ours": [], "frames by patch count": [], "whole clips by patch count": []}
        for seed in range(10):
            images = mixed_input(count * each, seed)
            patches = [size for frames, size in images for _ in range(frames)]
            costs = [rules.cost_of(size) for size in patches]
            whole = [frames * rules.cost_of(size) for frames, size in images]
            bound = max(sum(costs) / count, *costs)
            by_image = balancing.shares([frames * size for frames, size in images], count)
            found = (
                (costs, balancing.shares(costs, count)),
                (costs, balancing.shares(patches, count)),
                (whole, by_image),
            )
            for values, (true_costs, shares) in zip(excess.values(), found, strict=True):
                values.append(over_the_bound(true_costs, shares, bound))
        figures = "; ".join(f"{name} {mean(values):.1%}, {max(values):.1%}" for name, values in excess.items())
        print(f"{count} ranks, {each} inputs for each: {figures}")


def main() -> None:
    jobs = {job.__name__: job for job in (video, tiles, ranks, balance)}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--job", action="append", choices=jobs, help="default: all")
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.job or jobs:
        with torch.no_grad():
            jobs[name](DTYPES[arguments.dtype])


if __name__ == "__main__":
    main()
