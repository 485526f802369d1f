"""What a tuning file holds. People edit it, so each field is read as they spell it, or is named in an error."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

from vitops.kernels.choice.tiles import Tile, Tiles

FORMAT = 1

_KERNELS = ("attention", "rotary_attention", "attention_backward")
_DTYPES = ("bfloat16", "float16", "float32", "float64")
# These are keyed by their plain form.
_SYNONYMS = {
    **dict.fromkeys(("bf16", "torchbfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half", "torchfloat16", "torchhalf"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float", "single", "torchfloat32", "torchfloat"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double", "torchfloat64", "torchdouble"), "float64"),
}
_SIDES = (16, 32, 64, 128, 256)
_TILE_VALUES = (_SIDES, _SIDES, (1, 2, 4, 8, 16), range(1, 9), range(32, 256))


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
    unknown_fields: list[str] = field(default_factory=list)  # The file has these too, and they mean nothing to us.


def to_text(tuning: Tuning, machine: dict[str, str]) -> str:
    saved = {
        "format": FORMAT,
        "machine": machine,
        "rankings": [shape._asdict() | {"backends": names} for shape, names in tuning.rankings.items()],
        "tiles": [{"dtype": dtype, "head_size": size} | row._asdict() for (dtype, size), row in tuning.tiles.items()],
    }
    return json.dumps(saved, indent=1) + "\n"


def parse(data: bytes, machine: dict[str, str], architecture: str) -> Tuning:
    """It raises `ValueError`. The names of backends stay as they are written, since a plugin may register one later."""
    try:
        saved, tuning = json.loads(data, object_pairs_hook=_without_repeats), Tuning()
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    version = spelled_as("format", saved) if isinstance(saved, dict) else None
    if version is None:
        raise ValueError("it is not a tuning file, since it lacks 'format'")
    if _number(saved[version], "format") != FORMAT:
        raise ValueError(f"it has format {saved[version]!r}, and this version reads format {FORMAT}")
    saved = _fields(saved, "", ("format", "machine", "rankings", "tiles"), tuning)
    if saved["machine"] != machine:
        raise ValueError(f"its 'machine' says that it was measured on {saved['machine']}, and this is {machine}")
    for where, row in _rows(saved, "rankings", (*Shape._fields, "backends"), tuning).items():
        shape = Shape(
            _one_of((architecture,), row["architecture"], f"{where}.architecture"),
            _one_of(_KERNELS, row["kernel"], f"{where}.kernel"),
            *_dtype_and_size(row, where),
            _one_of(("short", "long"), row["segments"], f"{where}.segments"),
        )
        _add(tuning.rankings, shape, _names(row["backends"], f"{where}.backends"), where)
    for where, row in _rows(saved, "tiles", ("dtype", "head_size", *Tiles._fields), tuning).items():
        tiles = Tiles(*(_tile(row[name], f"{where}.{name}") for name in Tiles._fields))
        _add(tuning.tiles, _dtype_and_size(row, where), tiles, where)
    return tuning


def spelled_as(text: str, names: Collection[str]) -> str | None:
    """The name that `text` is, but for case, spaces and punctuation."""
    return text if text in names else next((name for name in names if _plain(name) == _plain(text)), None)


def _plain(text: str) -> str:
    return re.sub(r"[\s_.-]", "", text.casefold())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if spelled_as(name, found) is not None:
            raise ValueError(f"the field {name!r} is given twice")
        found[name] = value
    return found


def _fields(given: Any, where: str, names: Collection[str], tuning: Tuning) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{where} is {given!r}, not an object with the fields {', '.join(names)}")
    found = {spelled_as(key, names) or key: value for key, value in given.items()}
    unknown = [key for key in found if key not in names]
    for name in names:
        if name not in found:
            near = get_close_matches(name, unknown, 1)
            raise ValueError(f"{where or 'it'} lacks {name!r}" + (f", and has {near[0]!r}" if near else ""))
    tuning.unknown_fields += [f"{key!r} in {where}" if where else repr(key) for key in unknown]
    return found


def _rows(saved: Mapping[str, Any], table: str, names: Collection[str], tuning: Tuning) -> dict[str, dict[str, Any]]:
    """The rows of a table, each under the name that an error gives it."""
    if not isinstance(saved[table], list):
        raise ValueError(f"{table} is {saved[table]!r}, not a list of rows")
    rows = {f"{table}[{index}]": row for index, row in enumerate(saved[table])}
    return {where: _fields(row, where, names, tuning) for where, row in rows.items()}


def _add(table: dict[Any, Any], key: tuple[Any, ...], value: Any, where: str) -> None:
    if table.setdefault(key, value) != value:
        raise ValueError(f"{where} contradicts an earlier row for {', '.join(map(str, key))}")


def _one_of(names: Collection[str], value: Any, where: str) -> str:
    if isinstance(value, str) and (name := spelled_as(_SYNONYMS.get(_plain(value), value), names)):
        return name
    raise ValueError(f"{where} is {value!r}, not {' or '.join(map(repr, names))}")


def _number(value: Any, where: str) -> int:
    if digits := re.fullmatch(r"\s*([1-9][0-9]*)(\.0*)?\s*", str(value)):
        return int(digits[1])
    raise ValueError(f"{where} is {value!r}, not a whole number above 0")


def _dtype_and_size(row: Mapping[str, Any], where: str) -> tuple[str, int]:
    return _one_of(_DTYPES, row["dtype"], f"{where}.dtype"), _number(row["head_size"], f"{where}.head_size")


def _names(names: Any, where: str) -> tuple[str, ...]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{where} is {names!r}, not a list of backends")
    return tuple(names)


def _tile(values: Any, where: str) -> Tile:
    if isinstance(values, list) and len(values) in (4, 5):
        given = values[:4] if values[4:] == [None] else values
        numbers = [_number(value, f"{where}[{index}]") for index, value in enumerate(given)]
        if all(number in allowed for number, allowed in zip(numbers, _TILE_VALUES, strict=False)):
            return Tile(*numbers)
    raise ValueError(f"{where}, {values!r}, is not a tile")
