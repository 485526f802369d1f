"""Have a whole model read pages, stock and with `vitops.compile`."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import vitops
from vitops.cli.demo.photos import Photo
from vitops.cli.demo.subject import Subject
from vitops.cli.errors import UsageError, first_line
from vitops.cli.output import plain_console


@dataclass(frozen=True)
class Reading:
    tokens: list[int]
    seconds_to_first_token: float


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.start, self.times = time.perf_counter(), list[float]()

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def prepare(subject: Subject, page: Photo, prompt: str) -> Any:
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    try:
        text = subject.processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = subject.processor(text=text, images=[page.image], return_tensors="pt")
    except ValueError as error:
        raise UsageError(f"cannot make a prompt of the image {page.name}: {first_line(error)}") from error
    return inputs.to(subject.model.device)


def read(model: Any, inputs: Any, max_tokens: int) -> Reading:
    stopwatch = _Stopwatch()
    # granite-docling's own settings turn the cache off, and then every token would run the tower again.
    ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, use_cache=True, streamer=stopwatch)
    return Reading(ids[0, inputs["input_ids"].shape[1] :].tolist(), stopwatch.times[1])


def show_readings(subject: Subject, ours: Any, pages: list[Photo], prompt: str, max_tokens: int, label: str) -> None:
    """`ours` is a patched copy of the subject's model, and `label` names it."""
    prompts = [prepare(subject, page, prompt) for page in pages]
    console, progress = plain_console(), plain_console(stderr=True)
    progress.print("compiling", style="dim")
    with_compiling = read(vitops.compile(ours), prompts[0], 1).seconds_to_first_token
    read(subject.model, prompts[0], 1)  # so that neither side is timed cold
    table = Table("time to the first token")
    for heading in ("stock", label, "same tokens"):
        table.add_column(heading, justify="right")
    for page, inputs in zip(pages, prompts, strict=True):
        readings = []
        for way, model in (("stock", subject.model), (label, ours)):
            progress.print(f"{way}: {page.name}", style="dim")
            readings.append(read(model, inputs, max_tokens))
            _show_text(console, f"{page.label}, {way}", readings[-1], subject.processor, max_tokens)
        times = (f"{each.seconds_to_first_token:.2f} s" for each in readings)
        table.add_row(page.label, *times, "yes" if readings[0].tokens == readings[1].tokens else "no")
    console.print(table)
    console.print(f"The very first call, which compiles, took {with_compiling:.1f} s.")


def _show_text(console: Console, title: str, reading: Reading, processor: Any, max_tokens: int) -> None:
    cut = ", cut short by --max-tokens" if len(reading.tokens) == max_tokens else ""
    console.print(f"\n{title}: {len(reading.tokens)} tokens{cut}", style="bold")
    # A page can make the model write anything, and none of it may drive the terminal.
    text = "".join(each for each in processor.decode(reading.tokens) if each.isprintable() or each.isspace())
    console.print(text.strip(), end="\n\n", soft_wrap=True)
