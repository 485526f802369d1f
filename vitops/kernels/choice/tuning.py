"""The file in which `vitops tune` keeps its winners: one for each device and set of library versions."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vitops.kernels import devices
from vitops.kernels.choice.tiles import Tile, Tiles

FORMAT = 1
_GPU_PACKAGES = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4")


class Shape(NamedTuple):
    """What a ranking speaks for."""

    architecture: str
    kernel: str  # "attention", "rotary_attention" or "attention_backward"
    dtype: str
    head_size: int
    segments: str  # "short" or "long"


@dataclass
class Tuning:
    rankings: dict[Shape, tuple[str, ...]] = field(default_factory=dict)  # backends, fastest first
    tiles: dict[tuple[str, int], Tiles] = field(default_factory=dict)  # Triton's, by dtype and head size


_on_trial: dict[torch.device, Tuning] = {}


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("VITOPS_CACHE") or Path(caches, "vitops"))


def machine(device: torch.device) -> dict[str, str]:
    """All that a measurement is tied to. Not our own version: an upgrade keeps the file."""
    found = {"device": devices.name(device), "torch": str(torch.__version__)}
    for package in _GPU_PACKAGES if device.type == "cuda" else ():
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def path(device: torch.device) -> Path:
    digest = sha256(json.dumps(machine(device), sort_keys=True).encode()).hexdigest()[:12]
    return folder() / f"tuning-{devices.architecture(device)}-{digest}.json"


def current(device: torch.device) -> Tuning:
    return _on_trial.get(device) or _read(device)


@contextmanager
def trying(device: torch.device, tuning: Tuning) -> Iterator[None]:
    """In place of the file."""
    _on_trial[device] = tuning
    try:
        yield
    finally:
        del _on_trial[device]


@cache
def _read(device: torch.device) -> Tuning:
    if device.type not in ("cpu", "cuda") or not os.path.isdir(folder()):
        return Tuning()
    file = path(device)
    try:
        return _parse(json.loads(file.read_bytes()), machine(device))
    except FileNotFoundError:
        return Tuning()
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        warnings.warn(
            f"vitops: using the defaults in place of {file}: {cause}. `vitops tune` replaces it.", stacklevel=1
        )
        return Tuning()


def save(device: torch.device, tuning: Tuning) -> Path:
    saved = {
        "format": FORMAT,
        "machine": machine(device),
        "rankings": [shape._asdict() | {"backends": names} for shape, names in tuning.rankings.items()],
        "tiles": [{"dtype": dtype, "head_size": size} | row._asdict() for (dtype, size), row in tuning.tiles.items()],
    }
    file = path(device)
    file.parent.mkdir(parents=True, exist_ok=True)
    # A reader, or a crash, sees the old file or the new one.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        with Path(scratch, file.name).open("w") as draft:
            print(json.dumps(saved, indent=1), file=draft, flush=True)
            os.fsync(draft.fileno())
        os.replace(draft.name, file)
    _read.cache_clear()
    return file


def _parse(saved: Any, this_machine: dict[str, str]) -> Tuning:
    if not isinstance(saved, dict) or "format" not in saved:
        raise ValueError("it is not a tuning file")
    if saved["format"] != FORMAT:
        raise ValueError(f"it has format {saved['format']!r}, and this version reads format {FORMAT}")
    if saved["machine"] != this_machine:
        raise ValueError(f"it was measured on {saved['machine']}")
    rankings = {Shape(*(row[name] for name in Shape._fields)): _names(row["backends"]) for row in saved["rankings"]}
    tiles = {
        (row["dtype"], row["head_size"]): Tiles(*(_tile(row[name]) for name in Tiles._fields)) for row in saved["tiles"]
    }
    return Tuning(rankings, tiles)


def _names(names: Any) -> tuple[str, ...]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{names!r} is not a list of backends")
    return tuple(names)


def _tile(values: Any) -> Tile:
    tile, sides = Tile(*values), (16, 32, 64, 128, 256)
    allowed = sides, sides, (1, 2, 4, 8, 16), range(1, 9), (None, *range(32, 256))
    if not all(value in each and not isinstance(value, float) for value, each in zip(tile, allowed, strict=True)):
        raise ValueError(f"{values!r} is not a tile")
    return tile
