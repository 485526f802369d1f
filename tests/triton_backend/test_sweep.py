"""The tile sweep runs, at a toy size."""

import ast

import pytest

from tools import sweep_tiles
from vitops.kernels.triton import attention, tiles

TOY = ["--head-size", "16", "--heads", "1", "--tokens", "72"]


def test_it_prints_a_row_to_paste_and_leaves_the_table_alone(capsys):
    before = dict(tiles.TABLE)
    sweep_tiles.main([*TOY, "--kernels", "short", "grad_kv", "--tries", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.endswith(" ms") for line in lines) == 4
    [(row, found)] = ast.literal_eval(f"{{{lines[-1]}}}").items()
    assert row[1:] == (16, 80)
    assert tiles.Tiles(*[tiles.Tile(*tile) for tile in found]).short.rows == 64
    assert before == tiles.TABLE


def test_a_tile_that_gives_wrong_results_is_not_timed(capsys, monkeypatch):
    monkeypatch.setattr(attention, "sign_and_size", lambda scale: (1, 1.1 * scale))
    with pytest.raises(SystemExit, match="no tile of the long kernel passed"):
        sweep_tiles.main([*TOY, "--kernels", "long", "--tries", "1"])
    printed = capsys.readouterr().out
    assert "WRONG: out" in printed
    assert " ms" not in printed
