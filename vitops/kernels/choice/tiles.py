"""The tiles of the Triton kernels, unless `vitops tune` has found better. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int  # that a program owns
    visited: int  # rows of the other side in each step of its loop
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, so that more programs fit on a multiprocessor


class Tiles(NamedTuple):
    """One for each attention kernel."""

    short: Tile  # takes the segments of up to `rows` tokens, in one step
    long: Tile
    grad_q: Tile
    grad_kv: Tile


Key = tuple[str, int, int]  # architecture, bits of the dtype, largest head size

ROTARY = Tile(32, 0, 4, 1)

# Chosen from the compiler's registers, spills and shared memory. No row has been timed.
# Before triton 3.8, `grad_q` has one stage on sm_90, or ptxas would serialise its matrix instructions, and no register
# cap, under which it would then spill.
_ROWS: dict[Key, tuple[tuple[int, ...], ...]] = {
    # short, long, grad_q, grad_kv
    ("sm_80", 16, 80): ((64, 64, 4, 1), (128, 32, 4, 3), (64, 32, 4, 2), (64, 16, 4, 2)),
    ("sm_80", 16, 128): ((64, 64, 4, 1), (64, 32, 4, 3), (64, 32, 4, 2), (32, 32, 4, 2)),
    ("sm_80", 16, 256): ((32, 32, 4, 1), (64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    ("sm_80", 32, 128): ((32, 32, 4, 1), (32, 32, 4, 2), (32, 32, 8, 1), (32, 16, 8, 1)),
    ("sm_80", 32, 256): ((16, 16, 4, 1), (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("sm_86", 16, 80): ((64, 64, 4, 1), (128, 32, 4, 3), (64, 32, 4, 2), (64, 16, 4, 2)),
    ("sm_86", 16, 128): ((64, 64, 4, 1), (64, 32, 4, 2), (64, 32, 4, 2), (32, 32, 4, 2)),
    ("sm_86", 16, 256): ((32, 32, 4, 1), (64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    ("sm_86", 32, 128): ((32, 32, 4, 1), (32, 32, 4, 2), (32, 32, 8, 1), (32, 16, 8, 1)),
    ("sm_86", 32, 256): ((16, 16, 4, 1), (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("sm_90", 16, 80): ((64, 64, 4, 1, 168), (128, 64, 4, 3), (64, 64, 4, 2, 168), (64, 64, 4, 2)),
    ("sm_90", 16, 128): ((64, 64, 4, 1), (128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 2)),
    ("sm_90", 16, 256): ((32, 32, 4, 1), (128, 32, 8, 2), (64, 32, 4, 1), (32, 32, 8, 2)),
    ("sm_90", 32, 128): ((32, 32, 4, 1), (32, 32, 4, 2), (32, 32, 8, 1), (32, 16, 8, 1)),
    ("sm_90", 32, 256): ((16, 16, 4, 1), (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("sm_100", 16, 80): ((64, 64, 4, 1), (128, 64, 4, 3), (64, 64, 4, 2), (128, 64, 8, 2)),
    ("sm_100", 16, 128): ((64, 64, 4, 1), (128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 2)),
    ("sm_100", 16, 256): ((32, 32, 4, 1), (128, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    ("sm_100", 32, 128): ((32, 32, 4, 1), (32, 32, 4, 2), (32, 32, 8, 1), (32, 16, 8, 1)),
    ("sm_100", 32, 256): ((16, 16, 4, 1), (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("gfx942", 16, 80): ((64, 64, 4, 1), (128, 64, 4, 1), (64, 64, 4, 1), (64, 32, 4, 1)),
    ("gfx942", 16, 128): ((64, 64, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)),
    ("gfx942", 16, 256): ((32, 32, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1)),
    ("gfx942", 32, 128): ((32, 32, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1)),
    ("gfx942", 32, 256): ((16, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
    ("gfx1100", 16, 80): ((64, 64, 4, 1), (128, 32, 8, 1), (64, 16, 4, 1), (16, 16, 4, 1)),
    ("gfx1100", 16, 128): ((32, 32, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1)),
    ("gfx1100", 16, 256): ((16, 16, 4, 1), (32, 16, 4, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("gfx1100", 32, 128): ((16, 16, 8, 1), (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
    ("gfx1100", 32, 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
TABLE = {row: Tiles(*[Tile(*tile) for tile in tiles]) for row, tiles in _ROWS.items()}

# A soft cap, ALiBi and a grid's bias take more registers. With the tiles above, sm_90 would spill under its cap, and
# gfx942 would hold one program where it held two.
_FOR_CHANGED_SCORES: dict[Key, dict[str, Tile]] = {
    ("sm_90", 16, 80): {"grad_q": Tile(64, 64, 4, 2)},
    ("gfx942", 16, 80): {"long": Tile(128, 64, 8, 1)},
}


def for_changed_scores(row: Key) -> Tiles:
    return TABLE[row]._replace(**_FOR_CHANGED_SCORES.get(row, {}))


@cache
def key(architecture: str, dtype: torch.dtype, head_size: int) -> Key:
    """The row that serves a call. An architecture with none takes those of a relative with little shared memory."""
    if not any(architecture == row[0] for row in TABLE):
        relatives = {"sm_": "sm_86", "gfx9": "gfx942", "": "gfx1100"}
        architecture = next(name for prefix, name in relatives.items() if architecture.startswith(prefix))
    return min(row for row in TABLE if row[:2] == (architecture, dtype.itemsize * 8) and head_size <= row[2])
