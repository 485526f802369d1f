"""Run a stock model and a patched one side by side, on real photos or a page of text."""

import argparse
import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, Progress, TimeElapsedColumn
from rich.table import Table

import vitops
from vitops._internals.transformers import attention_implementation
from vitops.cli.demo.contenders import Job
from vitops.cli.demo.measure import Run, largest_error, measure, start_compiler
from vitops.cli.demo.page import typeset_page
from vitops.cli.demo.photos import Photo, read_photos
from vitops.cli.demo.reading import prepare
from vitops.cli.demo.subject import Patches, Subject, cut_into_patches, load_subject, random_subject
from vitops.cli.demo.whole_job import show_whole_job
from vitops.cli.errors import UsageError, first_line
from vitops.cli.options import DTYPES, count_up_to, usable_device
from vitops.cli.output import plain_console, quieten_libraries


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "default: three photos from scikit-image, or for a model that reads pages an A4 page of text"
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help=default)
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", help="a checkpoint; default: random weights")
    parser.add_argument("--device", type=usable_device, default="cpu", help="default: cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: float32")
    parser.add_argument("--int8", action="store_true", help="also apply vitops.quantize")
    reading = parser.add_argument_group("for a model that reads pages, such as ibm-granite/granite-docling-258M")
    reading.add_argument("--prompt", default="Convert this page to docling.", help="default: %(default)s")
    reading.add_argument("--max-tokens", type=count_up_to(1_000_000), default=2048, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    for package in ("transformers", "PIL", *([] if arguments.images else ["skimage"])):
        if find_spec(package) is None:
            raise UsageError(f"{package} is not installed: in a clone of vitops, run pip install '.[demo]'")
    images = read_photos(arguments.images)
    quieten_libraries()
    setting = DTYPES[arguments.dtype], arguments.device
    subject = load_subject(arguments.model, *setting) if arguments.model else random_subject(*setting)
    heading = f"{subject.description}\n{arguments.dtype} on {arguments.device}, {torch.get_num_threads()} threads."
    if not subject.reads:
        _show_tower(subject, images, arguments, heading)
        return 0
    pages = images if arguments.images else [typeset_page()]
    for page in pages:  # A page that cannot be used is named before anything is timed.
        prepare(subject, page, arguments.prompt)
    processor = subject.processor
    del subject  # Each contender loads a model of its own.
    plain_console().print(heading)
    show_whole_job(
        Job(arguments.model, *setting, pages, arguments.prompt, arguments.max_tokens), processor, arguments.int8
    )
    return 0


def _show_tower(subject: Subject, images: list[Photo], arguments: argparse.Namespace, heading: str) -> None:
    photos = [cut_into_patches(image, subject) for image in images]
    try:
        shared_weights = {id(each): each for each in subject.model.parameters()}
        patched = vitops.patch(copy.deepcopy(subject.model, shared_weights))
        if arguments.int8:
            vitops.quantize(patched)
    except ValueError as error:
        raise UsageError(f"cannot patch the model {arguments.model}: {first_line(error)}") from error
    start_compiler(arguments.device)

    console = plain_console()
    console.print(heading)
    ours = "vitops int8" if arguments.int8 else "vitops"
    backend = vitops.explain(patched, photos[0].pixels, **photos[0].keywords).backend
    runs = _run_each_way(subject.model, patched, photos, ours)
    stock_attention = str(attention_implementation(subject.model.config))
    console.print(_table(runs, photos, [stock_attention, stock_attention, str(backend)]))
    console.print("This is the tower alone. To time a whole job, decoder included, pass --model.")


def _run_each_way(stock: Any, patched: Any, photos: list[Patches], ours: str) -> dict[str, Run]:
    ways = {
        "stock eager": stock,
        "stock compiled": torch.compile(stock, dynamic=True),
        f"{ours} compiled": vitops.compile(patched, fullgraph=True),
    }
    with Progress(BarColumn(), TimeElapsedColumn(), console=plain_console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=len(ways) * len(photos))

        def on_step(step: str) -> None:
            # A line as well as the bar, which a pipe or a log does not show.
            progress.console.print(step, style="dim")
            progress.advance(task)

        return measure(ways, photos, on_step)


def _table(runs: dict[str, Run], photos: list[Patches], backends: list[str]) -> Table:
    stock, *compiled = runs.values()
    table = Table("")
    for way in runs:
        table.add_column(way, justify="right")
    table.add_row("graph breaks", "-", *(str(each.graph_breaks) for each in compiled))
    table.add_row("graphs", "-", *(str(each.graphs) for each in compiled))
    table.add_row("compile time", "-", *(f"{each.compile_seconds:.1f} s" for each in compiled), end_section=True)
    for index, photo in enumerate(photos):
        table.add_row(photo.photo.label, *(f"{each.seconds[index] * 1e3:.0f} ms" for each in runs.values()))
    table.add_section()
    table.add_row("relative error", "-", *(f"{largest_error(each, stock):.1e}" for each in compiled))
    table.add_row("attention backend", *backends)
    return table
