"""The search for tiles runs, at a toy size."""

import pytest
import torch

from tests.support.packs import DEVICE
from vitops.cli.output import plain_console
from vitops.cli.tune import tiles
from vitops.kernels.triton import launch

TOY = tiles.Trial(torch.empty(0, device=DEVICE).device, torch.bfloat16, 16, heads=1, tokens=72)
pytestmark = pytest.mark.usefixtures("repairs")


def present():
    return launch.tiles_at(TOY.device, TOY.dtype, TOY.head_size)


def test_it_keeps_the_fastest_and_changes_nothing_else(capsys, monkeypatch):
    before, timed = present(), tiles._milliseconds
    monkeypatch.setattr(tiles, "_milliseconds", lambda run: timed(run) and present().short.warps)
    best = tiles.best_row(TOY, 2, plain_console(), ["short", "grad_kv"])
    assert capsys.readouterr().out.count(" ms\n") == 4
    assert best == before._replace(short=before.short._replace(warps=before.short.warps // 2, registers=None))
    assert present() == before


def test_a_tile_that_gives_wrong_results_is_not_timed(capsys, monkeypatch):
    monkeypatch.setattr(launch, "sign_and_size", lambda scale: (1, 1.1 * scale))
    monkeypatch.setattr("vitops.kernels.triton.proof.why_failed", lambda call, kernel: None)
    assert tiles.best_row(TOY, 2, plain_console(), ["long"]) == present()
    printed = capsys.readouterr().out
    assert "WRONG: out" in printed
    assert " ms" not in printed
