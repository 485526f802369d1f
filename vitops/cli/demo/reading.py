"""Have a whole model read one page, and time each stage of that."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from vitops.cli.demo.photos import Photo
from vitops.cli.demo.subject import Subject
from vitops.cli.errors import UsageError, first_line


@dataclass(frozen=True)
class Reading:
    tokens: list[int]
    is_cut_short: bool
    seconds_in_tower: float
    seconds_to_first_token: float
    seconds: float


class _Stopwatch:
    """It notes the time of each event. It is also a streamer, to which `generate` hands the prompt and each token."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.start, self.times = device, time.perf_counter(), list[float]()

    def put(self, *_: object) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def prepare(subject: Subject, page: Photo, prompt: str, **options: Any) -> Any:
    """`options` go to the processor."""
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    try:
        text = subject.processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = subject.processor(text=text, images=[page.image], return_tensors="pt", **options)
    except ValueError as error:
        raise UsageError(f"cannot make a prompt of the image {page.name}: {first_line(error)}") from error
    return inputs.to(subject.model.device)


def read(model: Any, inputs: Any, max_tokens: int) -> Reading:
    from vitops.integrations.transformers.families import find_towers  # This imports Dynamo.

    tower = find_towers(model)[0].module
    at_tower, at_tokens = _Stopwatch(model.device), _Stopwatch(model.device)
    with tower.register_forward_pre_hook(at_tower.put), tower.register_forward_hook(at_tower.put):
        # granite-docling's own settings turn the cache off, and then every token would run the tower again.
        ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, use_cache=True, streamer=at_tokens)
    tokens, ends = ids[0, inputs["input_ids"].shape[1] :].tolist(), model.generation_config.eos_token_id
    return Reading(
        tokens,
        is_cut_short=len(tokens) == max_tokens and tokens[-1] not in (ends if isinstance(ends, list) else [ends]),
        seconds_in_tower=sum(at_tower.times[1::2]) - sum(at_tower.times[::2]),
        seconds_to_first_token=at_tokens.times[1],
        seconds=at_tokens.times[-1],
    )
