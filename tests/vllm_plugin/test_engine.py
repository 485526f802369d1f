"""The plugin in a running vLLM server, with trained granite-docling. It needs a vLLM that serves on a CPU."""

import re
from importlib.util import find_spec

import pytest
from PIL import Image, ImageDraw, ImageFont

from tools.pictures import DOCLING
from tools.vllm_engine import INT8, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="run `make test-vllm-engine`")]

LINES = "Twelve steel brackets come to 57.00.", "Payment is due on 3 March."
ATTENTION = "vitops runs MMEncoderAttention, on its cpu backend"
LAYERS = "vitops runs 48 of the 48 linear layers in the blocks of model.vision_model in int8, 12 with their activation"


def text_and_log(*options, **environment):
    page = Image.new("RGB", (1024, 256), "white")
    ImageDraw.Draw(page).text((60, 60), "\n".join(LINES), "black", ImageFont.load_default(36), spacing=20)
    with serving(*options, **environment) as engine:
        # The tags hold places on the page, which any change in rounding may move by a step.
        return re.sub(r"<[^<>]*>", "", engine.read(page, max_tokens=60)[0]), engine.log.read_text()


@pytest.fixture(scope="module")
def plain():
    text, log = text_and_log("--enforce-eager")
    assert all(line in text for line in LINES)
    assert "vitops runs" not in log
    return text


def test_on(plain):
    text, log = text_and_log("--enforce-eager", VITOPS_VLLM="1")
    assert text == plain
    assert ATTENTION in log


@pytest.mark.parametrize(
    "options",
    [["--enforce-eager"], ["--compilation-config", '{"compile_mm_encoder": true}']],
    ids=["eager", "compiled"],
)
def test_int8(plain, options):
    text, log = text_and_log(*INT8, *options)
    assert text == plain
    assert ATTENTION in log
    assert f"{LAYERS}, on " in log


def test_int8_in_sharded_layers(plain, tmp_path):
    """The decoder's heads can be shared only by three ranks, so its vocabulary is padded to suit."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(DOCLING)
    model.resize_token_embeddings(pad_to_multiple_of=3 * 64, mean_resizing=False)
    model.save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(DOCLING).save_pretrained(tmp_path)
    text, log = text_and_log(*INT8, "--enforce-eager", "--tensor-parallel-size", "3", model=str(tmp_path))
    assert text == plain
    assert LAYERS in log


def test_a_model_with_no_tower_is_refused():
    with pytest.raises(RuntimeError, match="vLLM marks none in this model"):
        text_and_log(*INT8, "--enforce-eager", "--max-model-len", "512", model="distilbert/distilgpt2")
