"""An unedited docling script on an A4 page, from start to exit on one thread, under `python` and `vitops run`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.texts import edits, plain
from vitops.cli.demo import page

SCRIPT = """
from docling.datamodel.base_models import InputFormat
from docling.document_converter import DocumentConverter, ImageFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

converter = DocumentConverter(format_options={InputFormat.IMAGE: ImageFormatOption(pipeline_cls=VlmPipeline)})
print(converter.convert("page.png").document.export_to_text())
"""
WAYS = {"python": [], "vitops run": ["-m", "vitops", "run"], "vitops run --int8": ["-m", "vitops", "run", "--int8"]}
RUNS = 2


def main():
    environment, right = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.getcwd()}, plain(" ".join(page.TEXT))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(SCRIPT)
        page.typeset_page().image.save(Path(folder, "page.png"))
        for way in list(WAYS) * RUNS:
            command, start = [os.path.abspath(sys.executable), *WAYS[way], "script.py"], time.perf_counter()
            text = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, check=True
            ).stdout
            seconds = time.perf_counter() - start
            print(f"{way}: {seconds:.1f} s, character error {edits(plain(text), right) / len(right):.1%}", flush=True)


if __name__ == "__main__":
    main()
