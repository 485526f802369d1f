"""granite-docling, a trained Idefics3, reads pages with `vitops.compile` as it does stock."""

import copy

import pytest
import torch
from torch._dynamo.utils import counters

import vitops
from tests.support.runtimes import image_features, onnx_runtime, openvino
from tests.support.towers import assert_near
from vitops.cli import main
from vitops.cli.demo.photos import Photo
from vitops.cli.demo.reading import prepare, read
from vitops.cli.demo.subject import cut_into_patches, load_subject

pytestmark = pytest.mark.slow

NAME = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
# Width and height, and the lines on the page.
PAGES = {
    (1000, 240): ["The harbour opens at seven.", "Boats must carry two lamps."],
    (620, 1000): ["Bread needs flour and water.", "Leave it to rise overnight."],
    (1000, 480): ["Mercury is the nearest planet.", "Its year lasts 88 days."],
}


def draw_page(size):
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((50, 60), "\n".join(PAGES[size]), "black", ImageFont.load_default(34), spacing=14)
    return Photo(f"{size}", size, image)


def load(dtype):
    pytest.importorskip("transformers")
    subject = load_subject(NAME, dtype, torch.device("cpu"))
    subject.processor.image_processor.size.longest_edge = 1536  # three tiles along the longer side, not four
    return subject


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reads_pages_of_different_shapes_with_one_compile(dtype):
    subject = load(dtype)
    ours, graphs, tile_counts = vitops.compile(copy.deepcopy(subject.model)), counters["stats"]["unique_graphs"], set()
    for size, lines in PAGES.items():
        inputs = prepare(subject, draw_page(size), PROMPT)
        tile_counts.add(inputs["pixel_values"].shape[1])
        with vitops.use_backend("cpu"):
            tokens = read(ours, inputs, 64).tokens
        assert all(line in subject.processor.decode(tokens) for line in lines)
        if dtype == torch.float32:
            assert tokens == read(subject.model, inputs, 64).tokens
    assert len(tile_counts) > 1
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert "  blocks 0-11: attention patched; compiled" in vitops.describe(ours).splitlines()


@torch.no_grad()
def test_features_in_bfloat16_are_as_near_float32_as_stocks():
    subject = load(torch.float32)
    tower = subject.model.model.vision_model
    tiles = cut_into_patches(draw_page((1000, 240)), type(subject)(tower, subject.processor.image_processor, ""))
    pixels, mask = tiles.pixels[:2], tiles.keywords["patch_attention_mask"][:2].clone()
    mask[1, 20:] = False
    exact = tower(pixels, mask)[0]
    stock = tower.bfloat16()(pixels.bfloat16(), mask)[0]
    ours = vitops.compile(tower)(pixels.bfloat16(), mask)[0]
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()


@torch.no_grad()
def test_the_onnx_file(tmp_path):
    subject = load(torch.float32)
    tower = subject.model.model.vision_model
    tiles = cut_into_patches(draw_page((1000, 240)), type(subject)(tower, subject.processor.image_processor, ""))
    pixels, mask = tiles.pixels[:2], tiles.keywords["patch_attention_mask"][:2].clone()
    mask[1, 20:] = False
    expected = dict(tower(pixels, mask))
    vitops.export_onnx(tower, tmp_path / "tower.onnx")
    for runtime in (onnx_runtime, openvino):
        assert_near(runtime(tmp_path / "tower.onnx")(pixels, mask), expected, 1e-4)


def test_the_onnx_file_with_the_connector(tmp_path):
    subject = load(torch.float32)
    pixels = prepare(subject, draw_page((1000, 240)), PROMPT)["pixel_values"][0, -2:]
    mask = torch.ones(2, 32, 32, dtype=torch.bool)
    mask[0, 20:] = False
    expected = image_features(subject.model, pixels, mask)
    assert expected["pooler_output"].shape == (2, 64, 576)
    vitops.export_onnx(subject.model, tmp_path / "tower.onnx", connector=True)
    for runtime in (onnx_runtime, openvino):
        assert_near(runtime(tmp_path / "tower.onnx")(pixels, mask), expected, 1e-4)


def test_the_demo(tmp_path, capsys, monkeypatch):
    draw_page((1000, 240)).image.save(tmp_path / "page.png")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    assert main(["demo", "--model", NAME, str(tmp_path / "page.png")]) == 0
    printed = capsys.readouterr().out
    assert "The harbour opens at seven." in printed
    assert "cut short" not in printed
    assert printed.count(" yes ") == 2
    assert not list(tmp_path.glob("cache/*"))  # The start-up was timed with a cache of its own.
