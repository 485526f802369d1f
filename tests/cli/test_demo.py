import functools
import re

import pytest
import torch

from tests.support.models import make_model
from vitops.cli import main
from vitops.cli.demo.photos import read_photos
from vitops.cli.demo.subject import random_subject
from vitops.cli.towers import random_tower

transformers = pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model().save_pretrained(folder)
    transformers.Qwen2VLImageProcessorPil(min_pixels=56**2, max_pixels=200**2).save_pretrained(folder)
    return folder


def save_photo(path, size=(150, 90)):
    Image.radial_gradient("L").resize(size).save(path)
    return str(path)


def row(table, label):
    line = next(line for line in table.splitlines() if label in line)
    return [cell.strip() for cell in re.split("[│|]", line)[2:-1]]


def test_a_checkpoint_in_a_folder(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # Inductor takes minutes
    photos = save_photo(tmp_path / "[bold]:cake:.png"), save_photo(tmp_path / "tall.jpg", (60, 140))
    assert main(["demo", *photos, "--model", str(checkpoint)]) == 0
    table, progress = capsys.readouterr()
    _, stock_breaks, breaks = row(table, "graph breaks")
    assert int(stock_breaks) > 0
    assert (breaks, row(table, "graphs")[2], row(table, "attention backend")[2]) == ("0", "1", "cpu")
    assert 0 < float(row(table, "relative error")[2]) < 1e-5
    assert row(table, "[bold]:cake:.png, 150x90")[2].endswith(" ms")
    assert "RANDOM" not in table
    assert "vitops compiled: " in progress


def test_int8(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert main(["demo", save_photo(tmp_path / "photo.png"), "--model", str(checkpoint), "--int8"]) == 0
    table = capsys.readouterr().out
    assert "vitops int8" in table
    assert 1e-3 < float(row(table, "relative error")[2]) < 0.1


def test_the_default_says_that_its_weights_are_random():
    assert "RANDOM weights" in random_subject(torch.float32, torch.device("cpu")).description
    assert len({photo.size for photo in read_photos([])}) == 3


def test_a_bfloat16_stock_tower_keeps_float32_frequencies():
    tower = random_tower(1, torch.bfloat16)
    assert {each.dtype for each in tower.parameters()} == {torch.bfloat16}
    assert {each.dtype for each in tower.buffers()} == {torch.float32}


def assert_one_line(arguments, capsys, *words):
    assert main(["demo", *map(str, arguments)]) == 2
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert all(str(word) in error for word in words)


def test_bad_images(tmp_path, capsys, monkeypatch):
    (tmp_path / "text.png").write_text("not a picture")
    save_photo(tmp_path / "cut.jpg", (600, 600))
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    for name in ("missing.png", "text.png", "cut.jpg", "."):
        assert_one_line([tmp_path / name], capsys, "cannot read the image", tmp_path / name)
    Image.new("F", (60, 60)).save(tmp_path / "depth.tiff")
    assert_one_line([tmp_path / "depth.tiff"], capsys, tmp_path / "depth.tiff", "32-bit values have no fixed range")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert_one_line([save_photo(tmp_path / "vast.png")], capsys, "vast.png", "13500 pixels")


def test_no_compiler(checkpoint, capsys, monkeypatch):
    def no_toolchain(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=no_toolchain))
    assert_one_line(["--model", checkpoint], capsys, "torch.compile does not work on cpu", "No working C++ compiler")


def test_bad_models(checkpoint, tmp_path, capsys):
    assert_one_line(["--model", tmp_path / "missing"], capsys, "cannot load the model", tmp_path / "missing")
    assert_one_line(["--model", tmp_path], capsys, "cannot load the model", tmp_path)
    for file in checkpoint.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "model.safetensors").write_bytes((checkpoint / "model.safetensors").read_bytes()[:5000])
    assert_one_line(["--model", tmp_path], capsys, "cannot load the model", tmp_path)

    model = make_model()
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "merger" not in k})
    capsys.readouterr()
    assert_one_line(["--model", tmp_path], capsys, tmp_path, "lacks 5 of its tower's weights")
