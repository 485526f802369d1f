"""The file in which `vitops tune` keeps its winners: one for each device and set of library versions."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import torch

from vitops.kernels import devices
from vitops.kernels.choice.tuning_format import Tuning, parse, to_text

_GPU_PACKAGES = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4")
_SECONDS_FOR_THE_LOCK = 60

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
    try:
        tuning = _parse_file(device)
    except ValueError as error:
        warnings.warn(f"vitops: using the defaults in place of {path(device)}: {error}", stacklevel=1)
        return Tuning()
    if tuning.unknown_fields:
        warnings.warn(f"vitops: using the rest of {path(device)}: {_unknown_fields(tuning)}", stacklevel=1)
    return tuning


def read_in_full(device: torch.device) -> Tuning:
    """The file as it is now. It raises `ValueError` if saving it again would lose anything."""
    tuning = _parse_file(device)
    if tuning.unknown_fields:
        raise ValueError(_unknown_fields(tuning))
    return tuning


def add_to_file(device: torch.device, new: Tuning) -> Path:
    """The rows of `new` replace those for the same calls. The rest stay, whichever run has saved them."""
    from filelock import FileLock  # It comes with torch.

    file = path(device).resolve()  # A link stays a link.
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock", _SECONDS_FOR_THE_LOCK), tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        old = read_in_full(device)
        # A reader, or a crash, sees the old file or the new one.
        with Path(scratch, file.name).open("w") as draft:
            draft.write(to_text(Tuning(old.rankings | new.rankings, old.tiles | new.tiles), machine(device)))
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, file)
    _read.cache_clear()
    return path(device)


def _parse_file(device: torch.device) -> Tuning:
    try:
        return parse(path(device).read_bytes(), machine(device), devices.architecture(device))
    except FileNotFoundError:
        return Tuning()
    except (OSError, RecursionError) as error:
        raise ValueError(error) from error


def _unknown_fields(tuning: Tuning) -> str:
    return f"there is no such field as {' or '.join(tuning.unknown_fields)}"
