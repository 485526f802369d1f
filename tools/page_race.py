"""granite-docling reads the demo's A4 page on one thread: stock, vitops, OpenVINO and llama.cpp, each in turn."""

import argparse
import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.table import Table

from tools.page_readers import MAX_TOKENS
from tools.pictures import DOCLING, PROMPT
from tools.texts import edits, plain
from vitops.cli.demo import page
from vitops.cli.demo.reading import prepare
from vitops.cli.demo.subject import load_subject

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
OURS = {
    "stock, bfloat16": ["bfloat16"],
    "patch, bfloat16": ["bfloat16", "patch"],
    "compile, bfloat16": ["bfloat16", "compile"],
    "patch, int8": ["bfloat16", "quantize", "patch"],
    "compile, int8": ["bfloat16", "quantize", "compile"],
    "stock, float32": ["float32"],
    "patch, float32": ["float32", "patch"],
}
OPENVINO = {
    "OpenVINO, bfloat16": [],
    "OpenVINO, int8 in groups of 128": ["128"],
    "OpenVINO, int8 in groups of 32": ["32"],
}
# The types of the tower and of the decoder. On Zen 5, its tower takes 1.4 to 1.6 times as long in q8_0, f16 or f32.
LLAMA = {"llama.cpp, bfloat16 and q8_0": ["bf16", "q8_0"]}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), env=ONE_THREAD, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr}")
    return done


def by_python(python, *arguments):
    return json.loads(output_of(python, "-m", "tools.page_readers", *arguments).stdout.splitlines()[-1])


def by_llama(folder, sources, checkpoint, tower, decoder):
    """Its times are from its own log, and leave out loading, as the others' do."""
    files = folder / f"mmproj-{tower}.gguf", folder / f"{decoder}.gguf"
    for file, options in zip(files, (["--mmproj", "--outtype", tower], ["--outtype", decoder]), strict=True):
        if not file.exists():
            output_of(
                folder / "peers/bin/python", sources / "convert_hf_to_gguf.py", checkpoint, "--outfile", file, *options
            )
    options = f"--threads 1 --temp 0 --predict {MAX_TOKENS} --ctx-size 2048 --flash-attn on --jinja -lv 4".split()
    inputs = "--mmproj", files[0], "--model", files[1], "--image", folder / "page.png", "--prompt", PROMPT
    done = output_of(folder / "llama/bin/llama-mtmd-cli", *inputs, *options, "--perf")
    return {"text": done.stdout, **_times(done.stderr)}


def _times(log):
    def stamp(event):
        minutes, seconds = re.search(rf"(\d+)\.(\d+\.\d+)\.\d+ I .*{event}", log).groups()
        return 60 * int(minutes) + float(seconds)

    milliseconds, steps = re.search(r" eval time = +(\S+) ms / +(\d+) runs", log).groups()
    last = stamp("total time") - stamp("encoding mtmd batch")
    return {"tokens": int(steps) + 1, "first": last - float(milliseconds) / 1000, "last": last}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where `make bench-page` has built the peers")
    parser.add_argument("llama", type=Path, help="llama.cpp's sources")
    parser.add_argument("--runs", type=int, default=2, help="the best of each contender counts")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the contenders' names")
    arguments = parser.parse_args()
    folder, checkpoint, photo = arguments.folder, snapshot_download(DOCLING), page.typeset_page()
    photo.image.save(folder / "page.png")
    torch.save(
        dict(prepare(load_subject(DOCLING, torch.float32, torch.device("cpu")), photo, PROMPT)), folder / "page.pt"
    )
    peers = folder / "peers/bin/python"
    contenders = {
        name: partial(by_python, sys.executable, "vitops", folder, checkpoint, *each) for name, each in OURS.items()
    }
    contenders |= {
        name: partial(by_python, peers, "openvino", folder, checkpoint, *each) for name, each in OPENVINO.items()
    }
    contenders |= {name: partial(by_llama, folder, arguments.llama, checkpoint, *each) for name, each in LLAMA.items()}
    readings = {name: [] for name in contenders if re.search(arguments.only, name)}
    for name in list(readings) * arguments.runs:
        readings[name].append(contenders[name]())
        print(f"{name}: {readings[name][-1]['last']:.1f} s", file=sys.stderr)

    best = {name: min(each, key=lambda reading: reading["last"]) for name, each in readings.items()}
    right = plain(" ".join(page.TEXT))
    table = Table("", "first token, s", "step, ms", "page, s", "tokens", "character error", "as stock in float32")
    for name, each in best.items():
        step = 1000 * (each["last"] - each["first"]) / (each["tokens"] - 1)
        is_same = each["text"] == best.get("stock, float32", {}).get("text")
        figures = [f"{value:.1f}" for value in (each["first"], step, each["last"])]
        error = edits(plain(each["text"]), right) / len(right)
        table.add_row(name, *figures, str(each["tokens"]), f"{error:.1%}", "same tokens" * is_same)
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
