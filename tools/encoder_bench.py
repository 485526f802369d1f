"""Time whole encoders: stock, under plain `torch.compile`, and after each of our calls.

The contenders run in turns, on one thread, after their outputs have been checked against stock's.
"""

import argparse
import copy
from functools import partial

import timm
import torch
import transformers
from rich.table import Table

import vitops
from vitops.cli.bench.race import Race, relative_error
from vitops.cli.options import DTYPES
from vitops.cli.output import plain_console

DINO, MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
VIT, TIMM = "google/vit-base-patch16-224", "vit_small_patch16_224.augreg_in21k_ft_in1k"
LLAMA = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}


def by_name(model):
    vitops.register_attention()
    model.set_attn_implementation("vitops")
    return model


WAYS = {
    "torch.compile": torch.compile,
    "patch": vitops.patch,
    "compile": vitops.compile,
    "backend": partial(torch.compile, backend="vitops"),
    "by name": by_name,
}
ENCODER_WAYS, DECODER_WAYS = ("torch.compile", "patch", "compile"), ("torch.compile", "backend", "by name")


def texts(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1000, 9000, mask.shape), "attention_mask": mask.long()}


def pixels(batch, side, name="pixel_values"):
    return {name: torch.randn(batch, 3, side, side)}


def whisper():
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    return transformers.WhisperModel(transformers.WhisperConfig(decoder_attention_heads=8, **sizes)).encoder


def llama(**sizes):
    return transformers.LlamaModel(transformers.LlamaConfig(num_key_value_heads=2, use_cache=False, **LLAMA | sizes))


def padded_images():
    shapes = torch.tensor([[16, 16], [8, 16], [8, 8], [4, 16]])
    mask = (torch.arange(256) < shapes.prod(1)[:, None]).int()
    return {"pixel_values": torch.randn(4, 256, 768), "pixel_attention_mask": mask, "spatial_shapes": shapes}


def jobs():
    """Each has a name, a function that builds the stock model, its inputs, and the ways to change it."""
    dino, minilm, vit = (partial(transformers.AutoModel.from_pretrained, name) for name in (DINO, MINILM, VIT))
    small_vit = partial(timm.create_model, TIMM, pretrained=True)
    yield "DINOv2-small, 518 px", dino, pixels(1, 518), ENCODER_WAYS
    yield "Whisper-base's encoder", whisper, {"input_features": torch.randn(1, 80, 3000)}, ENCODER_WAYS
    for batch in (1, 8):
        yield f"ViT-base, 224 px, batch of {batch}", vit, pixels(batch, 224), ENCODER_WAYS
        yield f"timm ViT-small, 224 px, batch of {batch}", small_vit, pixels(batch, 224, "x"), ENCODER_WAYS
    yield "MiniLM, 8 texts of 8 to 512 tokens", minilm, texts(*range(8, 513, 72)), ENCODER_WAYS
    yield "MiniLM, 8 texts of 25 to 32 tokens", minilm, texts(*range(25, 33)), ENCODER_WAYS
    yield "MiniLM, one text of 12 tokens", minilm, texts(12), ENCODER_WAYS
    siglip2 = partial(transformers.Siglip2VisionModel, transformers.Siglip2VisionConfig())
    yield "SigLIP2-base, half padding", siglip2, padded_images(), ("patch", "compile")
    yield "Llama, 4 texts of 128 to 512 tokens", llama, texts(128, 256, 384, 512), DECODER_WAYS
    wide, thin = partial(llama, hidden_size=2048, intermediate_size=5632), partial(llama, hidden_size=64)
    yield "Llama, 2,048 wide, one token", wide, texts(1), DECODER_WAYS
    yield "Llama, 64 wide, 8 tokens", thin, texts(8), DECODER_WAYS


def prepare(stock, change, inputs):
    model = change(copy.deepcopy(stock))

    def work():
        outputs = model(**inputs)
        return [outputs if torch.is_tensor(outputs) else outputs[int("spatial_shapes" in inputs)]]

    return work


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(prog="python -m tools.encoder_bench", description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--only", action="append", metavar="TEXT", help="time the jobs whose names hold this text")
    options = parser.parse_args()
    dtype = DTYPES[options.dtype]
    torch.set_num_threads(1)
    table = Table("work", "stock, ms", *WAYS, title=f"Speed over stock, in {options.dtype}", box=None)
    for name, build, given, ways in jobs():
        if options.only and not any(text in name for text in options.only):
            continue
        torch.compiler.reset()
        stock = build().eval().to(dtype)
        inputs = {key: x.to(dtype) if x.is_floating_point() else x for key, x in given.items()}
        changes = {"stock": lambda model: model} | {way: WAYS[way] for way in ways}
        contenders = {way: {"": partial(prepare, stock, change, inputs)} for way, change in changes.items()}
        (expected,) = contenders["stock"][""]()()
        race = Race(torch.device("cpu"), lambda found, right=expected: relative_error(found[0], right), 0.05, 60, 5)
        baseline, *others = race.run(contenders)
        ratios = {each.name: f"{baseline.seconds / each.seconds:.2f}" if each.seconds else each.note for each in others}
        table.add_row(name, f"{baseline.seconds * 1e3:,.1f}", *(ratios.get(way, "") for way in WAYS))
    plain_console().print(table)


if __name__ == "__main__":
    main()
