"""Time vLLM's Qwen2.5-VL-3B tower on one page, with the plugin off and on.

One window layer and one full layer are run, and weighted as the real tower's 28 and 4.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import vitops
from tools.vllm_tower import QWEN_3B, configured, plugin_on, random_pixels, random_tower, world_of_one

WINDOW_LAYERS, FULL_LAYERS = 28, 4
OPS, REST = "attention and rotary, 32 layers", "everything else, 32 layers"


def time_every_module(tower: torch.nn.Module, seconds: dict[torch.nn.Module, float]) -> None:
    """Keep the time of each module's last call. Hooks would not do: vLLM's compilable blocks skip them."""

    def timed(module: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        out = forward(*args, **kwargs)
        seconds[module] = time.perf_counter() - start
        return out

    for module in tower.modules():
        module.forward = partial(timed, module, module.forward)


def parts(tower: torch.nn.Module, seconds: dict[torch.nn.Module, float]) -> dict[str, float]:
    window, full = tower.blocks
    window_ops, full_ops = (seconds[block.attn.attn] + seconds[block.attn.apply_rotary_emb] for block in (window, full))
    ops = WINDOW_LAYERS * window_ops + FULL_LAYERS * full_ops
    total = seconds[tower] + (WINDOW_LAYERS - 1) * seconds[window] + (FULL_LAYERS - 1) * seconds[full]
    return {
        "attention and rotary, window layer": window_ops,
        "attention and rotary, full layer": full_ops,
        OPS: ops,
        REST: total - ops,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--page", type=int, nargs=2, default=[58, 44], metavar=("ROWS", "COLUMNS"), help="in patches")
    parser.add_argument("--repeats", type=int, default=1, help="passes of each tower, in turn; the best time counts")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if any(side <= 0 or side % 2 for side in options.page):
        parser.error(f"--page takes positive even sides, got {options.page}")
    if min(options.repeats, options.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")

    with world_of_one(), configured():
        torch.set_num_threads(options.threads)
        stock = random_tower(getattr(torch, options.dtype), **QWEN_3B)
        with plugin_on():
            ours = random_tower(getattr(torch, options.dtype), **QWEN_3B)
        runs: dict[torch.nn.Module, list[dict[str, float]]] = {stock: [], ours: []}
        outputs, seconds = {}, {}
        small, page = [[1, 8, 8]], [[1, *options.page]]
        for tower in runs:
            time_every_module(tower, seconds)
            tower(random_pixels(small), small)  # loads the kernels
        backend = vitops.explain(ours, random_pixels(small), small).backend
        for tower in [stock, ours] * options.repeats:
            outputs[tower] = tower(random_pixels(page), page)
            runs[tower].append(parts(tower, seconds))

    difference = (outputs[ours].double() - outputs[stock]).norm() / outputs[stock].double().norm()
    title = f"{options.page[0] * options.page[1]:,} patches, {options.dtype}, {options.threads} thread(s)"
    table = Table(
        "seconds", "vLLM", f"vitops ({backend})", "ratio", title=title, caption=f"outputs differ by {difference:.1e}"
    )
    best = {part: [min(run[part] for run in runs[tower]) for tower in runs] for part in runs[stock][0]}
    # Everything else is the same code on both sides, and its noise can be larger than the ops' whole time.
    best["the tower, with the lower of those"] = [ops + min(best[REST]) for ops in best[OPS]]
    for part, (before, after) in best.items():
        table.add_row(part, f"{before:.3f}", f"{after:.3f}", f"{before / after:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
