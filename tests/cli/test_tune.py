"""`vitops tune`, and the file that it saves."""

import json
import time
from pathlib import Path

import pytest
import torch

import vitops
from tests.support.towers import one_warning
from vitops.cli import main
from vitops.cli.bench import machine
from vitops.kernels import reference
from vitops.kernels.choice import registry, tuning

CPU = torch.device("cpu")
STORED = Path(__file__).with_name("tuning_format_1.json").read_text()
TUNE = ["tune", "--device", "cpu", "--dtype", "float32", "--patches", "60", "--head-size"]


def as_in_a_new_process():
    tuning._read.cache_clear()
    registry.forget_choices()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, own_registry):
    monkeypatch.setenv("VITOPS_CACHE", str(tmp_path))
    monkeypatch.setattr(machine, "peak_flops", lambda dtype, device: None)
    monkeypatch.setattr("vitops.cli.bench.race._MIN_WALL_SAMPLE", 0)
    as_in_a_new_process()
    yield
    as_in_a_new_process()


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr(tuning, "machine", lambda device: json.loads(STORED)["machine"])
    return tuning.path(CPU)


def explained(head_size=16):
    q = torch.empty(40, 2, head_size)
    return vitops.explain(vitops.varlen_attention, q, q, q, torch.tensor([0, 40]))


def test_the_default_follows_it_and_a_second_run_adds_to_it(capsys):
    vitops.register_backend("slow", attention=lambda call: time.sleep(0.03) or reference.attention(call))
    assert explained().backend == "slow"
    assert main([*TUNE, "16"]) == 0
    assert "was measured to be faster" in explained().reasons["slow"]
    assert explained(8).backend == "slow"
    assert main([*TUNE, "8"]) == 0
    as_in_a_new_process()
    assert "slow" not in (explained().backend, explained(8).backend)
    assert list(tuning.folder().iterdir()) == [tuning.path(CPU)]
    assert str(tuning.path(CPU)) in capsys.readouterr().out


def test_a_wrong_backend_is_ranked_last(capsys):
    vitops.register_backend("wrong", attention=lambda call: [1.1 * x for x in reference.attention(call)])
    assert main([*TUNE, "16"]) == 1
    assert "vitops wrong failed on forward" in capsys.readouterr().out
    assert explained().backend != "wrong"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1(stored, encoding):
    stored.write_text(STORED, encoding, newline="\r\n")
    assert explained().backend == "sdpa"
    assert tuning.current(CPU).tiles["bfloat16", 80].long == (128, 128, 8, 2, 168)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        (STORED[:100], "line"),
        ("[]", "not a tuning file"),
        (STORED.replace('"format": 1', '"format": 2'), "has format 2"),
        (STORED.replace("a chip", "another"), "was measured on"),
        (STORED.replace('"backends"', '"names"'), "lacks 'backends'"),
        (STORED.replace('["sdpa", "cpu"]', '"sdpa"'), "not a list of backends"),
        (STORED.replace("[128, 128", "[100, 128"), "is not a tile"),
    ],
)
def test_a_damaged_or_foreign_file_gives_one_warning_and_the_defaults(stored, text, cause):
    stored.write_text(text)
    with one_warning(cause):
        assert [explained().backend, explained(8).backend] == ["cpu", "cpu"]


def test_a_write_that_fails_leaves_the_old_file(stored, monkeypatch, capsys):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    stored.write_text(STORED)
    monkeypatch.setattr(tuning.os, "fsync", disk_full)
    assert main([*TUNE, "8"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert (stored.read_text(), list(stored.parent.iterdir())) == (STORED, [stored])


def test_a_folder_that_cannot_be_written_is_named_first(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VITOPS_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr("vitops.cli.tune.attention.measure", None)
    assert main([*TUNE, "8"]) == 2
    assert "set VITOPS_CACHE" in capsys.readouterr().err
