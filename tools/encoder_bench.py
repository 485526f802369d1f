"""Time trained encoders and a small decoder under `attn_implementation="vitops"`, and a padded SigLIP2 batch.

Each is timed in turns with stock SDPA, on one thread, after its outputs have been checked against that.
"""

import argparse
import copy
from functools import partial

import torch
import transformers
from rich.table import Table

import vitops
from vitops.cli.bench.race import Race, relative_error
from vitops.cli.options import DTYPES
from vitops.cli.output import plain_console

DINO, MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"


def by_name(model):
    model.set_attn_implementation("vitops")
    return model


def texts(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1000, 9000, mask.shape), "attention_mask": mask.long()}


def jobs(dtype):
    """A name, the stock model, its inputs, and the ways to change it."""
    named = {"by name": by_name}
    dino, minilm = (transformers.AutoModel.from_pretrained(name, dtype=dtype) for name in (DINO, MINILM))
    for side in (644, 224):
        yield f"DINOv2-small, {side} px", dino, {"pixel_values": torch.randn(1, 3, side, side, dtype=dtype)}, named
    yield "MiniLM, 8 texts of 32 to 256 tokens", minilm, texts(*range(32, 257, 32)), named
    yield "MiniLM, 8 texts of 25 to 32 tokens", minilm, texts(*range(25, 33)), named
    yield "MiniLM, one text of 12 tokens", minilm, texts(12), named
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1408, num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=2
    )
    llama = transformers.LlamaModel(config).eval().to(dtype)
    yield "Llama, random, 1,024 tokens", llama, texts(1024), named
    yield "Llama, random, 4 texts of 128 to 512 tokens", llama, texts(128, 256, 384, 512), named
    shapes = torch.tensor([[16, 16], [8, 16], [8, 8], [4, 16]])
    mask = (torch.arange(256) < shapes.prod(1)[:, None]).int()
    images = {
        "pixel_values": torch.randn(4, 256, 768, dtype=dtype),
        "pixel_attention_mask": mask,
        "spatial_shapes": shapes,
    }
    siglip = transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig()).eval().to(dtype)
    yield "SigLIP2-base, random, half padding", siglip, images, {"patch": vitops.patch, "compile": vitops.compile}


def prepare(stock, change, inputs):
    model = change(copy.deepcopy(stock))
    return lambda: [model(**inputs)["pooler_output" if "spatial_shapes" in inputs else "last_hidden_state"]]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    dtype = DTYPES[parser.parse_args().dtype]
    torch.set_num_threads(1)
    vitops.register_attention()
    table = Table("model", "vitops", "stock, ms", "ratio", box=None)
    for name, stock, inputs, changes in jobs(dtype):
        contenders = {
            way: {"": partial(prepare, stock, change, inputs)}
            for way, change in ({"stock": lambda model: model} | changes).items()
        }
        (expected,) = contenders["stock"][""]()()
        race = Race(torch.device("cpu"), lambda found, right=expected: relative_error(found[0], right), 0.05, 40, 6)
        baseline, *ours = race.run(contenders)
        for entry in ours:
            ratio = f"{baseline.seconds / entry.seconds:.2f}" if entry.seconds else entry.note
            table.add_row(name, entry.name, f"{baseline.seconds * 1e3:,.1f}", ratio)
    plain_console().print(table)


if __name__ == "__main__":
    main()
