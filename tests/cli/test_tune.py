"""`vitops tune`, and the file that it saves."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import vitops
from tests.support.towers import one_warning
from vitops.cli import main
from vitops.cli.bench import attention, machine
from vitops.kernels import reference
from vitops.kernels.choice import registry, tuning
from vitops.kernels.choice.tuning_format import Shape

CPU = torch.device("cpu")
STORED = Path(__file__).with_name("tuning_format_1.json").read_text()
SHAPE = Shape("cpu", "attention", "float32", 16, "short")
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


def files():
    return [each for each in tuning.folder().iterdir() if each.suffix != ".lock"]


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
    assert files() == [tuning.path(CPU)]
    printed = capsys.readouterr().out
    assert str(tuning.path(CPU)) in printed
    assert float(re.search(r"slow\s+([\d.]+)", printed)[1]) >= 30


def test_a_run_keeps_what_another_saves_meanwhile(stored, monkeypatch):
    stored.write_text(STORED)
    measure, theirs = attention.measure, STORED.replace('"sdpa", "cpu"', '"cpu", "sdpa"').replace("168", "96")
    monkeypatch.setattr(
        attention, "measure", lambda *args, **kwargs: stored.write_text(theirs) and measure(*args, **kwargs)
    )
    assert main([*TUNE, "8"]) == 0
    saved = tuning.current(CPU)
    assert (saved.rankings[SHAPE], saved.tiles["bfloat16", 80].long.registers) == (("cpu", "sdpa"), 96)
    assert SHAPE._replace(head_size=8) in saved.rankings


def test_saves_at_the_same_moment_take_turns(monkeypatch):
    monkeypatch.setattr(tuning.os, "fsync", lambda descriptor: time.sleep(0.05))
    rows = [{SHAPE._replace(head_size=size): ("sdpa", "cpu")} for size in (8, 16, 24)]
    with ThreadPoolExecutor(len(rows)) as pool:
        list(pool.map(lambda row: tuning.add_to_file(CPU, tuning.Tuning(row)), rows))
    assert tuning.current(CPU).rankings == rows[0] | rows[1] | rows[2]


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
    ("ours", "theirs"),
    [
        ('"sdpa"', '" SDPA"'),
        *(('"float32"', f'"{name}"') for name in ("fp32", "FP32", "float", "torch.float32", "Float 32")),
        ('"bfloat16"', '"bf16"'),
        ('"architecture": "cpu"', '"Architecture": "CPU"'),
        ('"attention"', '"Attention "'),
        ('"head_size": 16', '"head size": "16"'),
        ('"head_size": 80', '"headSize": 80.0'),
        ('"format": 1', '"Format": "1"'),
        ("[128, 128", '["128", 128'),
    ],
)
def test_other_spellings(stored, ours, theirs):
    assert ours in STORED
    stored.write_text(STORED.replace(ours, theirs))
    assert explained().backend == "sdpa"
    assert tuning.current(CPU).tiles["bfloat16", 80].long == (128, 128, 8, 2, 168)


def test_a_backend_that_is_not_installed_is_named_passed_over_and_kept(stored):
    stored.write_text(STORED.replace('"sdpa"', '"My-Plugin", "sdpa"'))
    with one_warning("'My-Plugin' in the 'backends'"):
        assert main(["info"]) == 0
    assert explained().backend == "sdpa"
    tuning.add_to_file(CPU, tuning.Tuning())
    assert "My-Plugin" in stored.read_text()
    vitops.register_backend("my_plugin", attention=reference.attention, priority=1)
    assert "my_plugin was measured to be faster" in explained().reasons["sdpa"]


def test_an_unknown_field_is_named_and_kept(stored, capsys):
    stored.write_text(text := STORED.replace('"kernel"', '"note": "mine", "kernel"'))
    with one_warning("no such field as 'note' in rankings"):
        assert explained().backend == "sdpa"
    assert (main([*TUNE, "8"]), stored.read_text()) == (2, text)
    assert "'note' in rankings[0]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON (Expecting value"),
        (STORED[:100], "line"),
        ("[]", "not a tuning file"),
        (STORED.replace('"format": 1', '"format": 2'), "has format 2"),
        (STORED.replace("a chip", "another"), "was measured on"),
        (STORED.replace('"backends"', '"names"'), "lacks 'backends'"),
        (STORED.replace('["sdpa", "cpu"]', '"sdpa"'), "not a list of backends"),
        (STORED.replace("[128, 128", "[100, 128"), "is not a tile"),
        (STORED.replace("4, 1, null", "4, true, null"), "tiles[0].grad_q[3] is True"),
        (STORED.replace('"segments"', '"segmnts"'), "lacks 'segments', and has 'segmnts'"),
        (STORED.replace('"float32"', '"int8"'), "rankings[0].dtype is 'int8'"),
        (STORED.replace('"attention"', '"forward"'), "kernel is 'forward', not 'attention' or"),
        (STORED.replace('"cpu", "kernel"', '"sm_90", "kernel"'), "architecture is 'sm_90'"),
        (STORED.replace(": 16,", ": [16],"), "head_size is [16], not a whole number"),
        (STORED.replace('"kernel"', '"dtype": "fp16", "kernel"'), "'dtype' is given twice"),
        (re.sub(r'(?s)(\{"architecture.*?)\["sdpa", "cpu"\]\}', r"\g<0>, \1[]}", STORED), "contradicts"),
    ],
)
def test_a_damaged_or_foreign_file_gives_one_warning_and_the_defaults_and_is_kept(stored, text, cause, capsys):
    stored.write_text(text)
    with one_warning(cause):
        assert [explained().backend, explained(8).backend] == ["cpu", "cpu"]
    assert (main([*TUNE, "8"]), stored.read_text()) == (2, text)
    assert cause in capsys.readouterr().err


def test_a_write_that_fails_leaves_the_old_file(stored, monkeypatch, capsys):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    stored.write_text(STORED)
    monkeypatch.setattr(tuning.os, "fsync", disk_full)
    assert main([*TUNE, "8"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert (stored.read_text(), files()) == (STORED, [stored])


def test_a_folder_that_cannot_be_written_is_named_first(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VITOPS_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr("vitops.cli.tune.attention.measure", None)
    assert main([*TUNE, "8"]) == 2
    assert "set VITOPS_CACHE" in capsys.readouterr().err
