"""Time the first call of `vitops.compile` at 4 and 32 layers, from an empty cache and then a warm one."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch

import vitops
from vitops.cli.towers import random_inputs, random_tower


def first_call_seconds(depth: int) -> float:
    tower = random_tower(depth, device="cuda" if torch.cuda.is_available() else "cpu")
    inputs = random_inputs(tower, [(1, 8, 8)])  # small, so that the time is the compiler's
    start = time.perf_counter()
    with torch.no_grad():
        vitops.compile(tower)(*inputs).pooler_output.cpu()
    return time.perf_counter() - start


def in_new_process(depth: int, cache: str) -> float:
    command = [sys.executable, "-m", "tools.cold_start", "--depth", str(depth)]
    # Inductor keeps its precompiled headers under the temporary folder, wherever its cache is.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    return float(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, help="time this depth alone, in this process")
    if depth := parser.parse_args().depth:
        print(first_call_seconds(depth))
        return
    for depth in (4, 32):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = in_new_process(depth, cache), in_new_process(depth, cache)
        print(f"{depth:2} layers: cold {cold:.1f} s, warm {warm:.1f} s")


if __name__ == "__main__":
    main()
