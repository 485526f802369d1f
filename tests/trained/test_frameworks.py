"""Scripts whose framework loads the model print the same under `vitops run` as under `python`."""

import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT

pytestmark = pytest.mark.slow

DOCLING = """
from docling.datamodel.base_models import InputFormat
from docling.document_converter import DocumentConverter, ImageFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline
from PIL import Image, ImageDraw, ImageFont

page = Image.new("RGB", (1000, 240), "white")
text = "The harbour opens at seven.\\nBoats must carry two lamps."
ImageDraw.Draw(page).text((50, 60), text, "black", ImageFont.load_default(34), spacing=14)
page.save("page.png")
converter = DocumentConverter(format_options={InputFormat.IMAGE: ImageFormatOption(pipeline_cls=VlmPipeline)})
print(converter.convert("page.png").document.export_to_markdown())
"""
PIPELINE = """
import skimage.data
from PIL import Image
from transformers import pipeline

classify = pipeline("image-classification", "google/vit-base-patch16-224")
print([(each["label"], round(each["score"], 2)) for each in classify(Image.fromarray(skimage.data.chelsea()), top_k=2)])
"""
SENTENCES = """
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
vectors = model.encode(["The harbour opens at seven.", "Boats must carry two lamps. " * 40, "A port"])
print([round(each, 2) for each in model.similarity(vectors, vectors)[0].tolist()])
"""
# For each package, a script and a part of what it prints.
SCRIPTS = {
    "docling": (DOCLING, "The harbour opens at seven."),
    "transformers": (PIPELINE, "Egyptian cat"),
    "sentence_transformers": (SENTENCES, "[1.0, 0.14, 0.29]"),
}


@pytest.mark.parametrize("package", SCRIPTS)
def test_an_unedited_script(package, tmp_path):
    pytest.importorskip(package)
    script, expected = SCRIPTS[package]
    (tmp_path / "script.py").write_text(script)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "capture_output": True, "text": True}
    stock, ours = (
        subprocess.run([sys.executable, *words, "script.py"], **options) for words in ([], ["-m", "vitops", "run"])
    )
    assert expected in stock.stdout, stock.stderr
    # In bfloat16 two of docling's location tags tie, and the choice between them moves a paragraph break.
    assert (ours.returncode, ours.stdout.split()) == (0, stock.stdout.split()), ours.stderr
    (line,) = [each for each in ours.stderr.splitlines() if each.startswith("vitops: ")]
    assert "attention patched" in line
