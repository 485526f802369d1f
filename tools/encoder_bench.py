"""Time whole encoders, stock and after each of our calls.

The contenders run in turns, after their outputs have been checked against stock's. Weights are random, and the
larger models have four blocks.
"""

import argparse
import copy
import itertools
import warnings
from functools import partial

import timm
import torch
import transformers
from rich.table import Table

import vitops
from vitops.cli.bench.race import Race, relative_error
from vitops.cli.options import DTYPES
from vitops.cli.output import plain_console

LLAMA = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
SHORT = {"num_hidden_layers": 4}
# Rounding is amplified by random weights, and in int8 all the more.
TOLERANCE, INT8_TOLERANCE = 0.05, 0.25


def by_name(model):
    vitops.register_attention()
    model.set_attn_implementation("vitops")
    return model


WAYS = {
    "patch": vitops.patch,
    "compile": vitops.compile,
    "quantize": vitops.quantize,
    "torch.compile": torch.compile,
    "backend": partial(torch.compile, backend="vitops"),
    "by name": by_name,
}
ENCODER_WAYS, DECODER_WAYS = ("patch", "compile", "quantize"), ("torch.compile", "backend", "by name")


def texts(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1000, 9000, mask.shape), "attention_mask": mask.long()}


def pixels(batch, side, name="pixel_values"):
    return {name: torch.randn(batch, 3, side, side)}


def from_config(name, **sizes):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**sizes))


def from_timm(name, **sizes):
    return partial(timm.create_model, name, num_classes=0, **sizes)


def padded_images():
    shapes = torch.tensor([[16, 16], [4, 16]])
    mask = (torch.arange(256) < shapes.prod(1)[:, None]).int()
    return {"pixel_values": torch.randn(2, 256, 768), "pixel_attention_mask": mask, "spatial_shapes": shapes}


def encoders():
    """Each has a name, a function that builds the stock model, and its inputs."""
    minilm, whisper = from_config("BertModel", **MINILM), from_config("WhisperModel")
    dino = from_config("Dinov2Model", **SHORT, hidden_size=384, num_attention_heads=6, image_size=518)
    yield "MiniLM, 12 tokens", minilm, texts(12)
    yield "MiniLM, 4 texts of 8 to 256", minilm, texts(8, 90, 170, 256)
    yield "BERT-base, 16 tokens", from_config("BertModel", **SHORT), texts(16)
    yield "T5-small, 128 tokens", from_config("T5EncoderModel"), texts(128)
    yield "DeiT-tiny", from_timm("deit_tiny_patch16_224"), pixels(1, 224, "x")
    yield "Swin-tiny", from_timm("swin_tiny_patch4_window7_224"), pixels(1, 224, "x")
    yield "BEiT-base", from_timm("beit_base_patch16_224", depth=4), pixels(1, 224, "x")
    yield "ViT-base", from_config("ViTModel", **SHORT), pixels(1, 224)
    yield "DINOv2-small, 518 px", dino, pixels(1, 518)
    yield "SigLIP2-base, padded", from_config("Siglip2VisionModel", **SHORT), padded_images()
    yield "Whisper-tiny", lambda: whisper().encoder, {"input_features": torch.randn(1, 80, 3000)}
    yield "wav2vec2-base, 1 s", from_config("Wav2Vec2Model", **SHORT), {"input_values": torch.randn(1, 16000)}


def decoders():
    llama = partial(from_config, "LlamaModel", num_key_value_heads=2, use_cache=False, **LLAMA)
    yield "Llama, 4 texts of 128 to 512", llama(), texts(128, 256, 384, 512)
    yield "Llama, 2,048 wide, one token", llama(hidden_size=2048, intermediate_size=5632), texts(1)
    yield "Llama, 64 wide, 8 tokens", llama(hidden_size=64), texts(8)


def prepare(stock, change, inputs, trains):
    """A step of training is a forward and a backward pass, with no dropout."""
    # They share the weights, since where those lie in memory moves a time by several percent.
    model = change(copy.deepcopy(stock, {id(each): each for each in stock.parameters()}))

    @torch.set_grad_enabled(trains)
    def work():
        outputs = model(**inputs)
        out = outputs if torch.is_tensor(outputs) else outputs[int("spatial_shapes" in inputs)]
        if trains:
            model.zero_grad()
            out.backward(out.detach().cos())
        return [out.detach()]

    return work


def race(stock, inputs, ways, trains, seconds):
    changes = {"stock": lambda model: model} | {way: WAYS[way] for way in ways}
    contenders = {way: {"": partial(prepare, stock, change, inputs, trains)} for way, change in changes.items()}
    (expected,) = contenders["stock"][""]()()
    error_of = lambda found: relative_error(found[0], expected)  # noqa: E731
    # All get as many turns, so that a change in the machine's speed meets them alike.
    trial = Race(torch.device("cpu"), error_of, TOLERANCE, 1).run({"stock": contenders["stock"]})[0].seconds
    turns = max(int(seconds / trial), 5)
    return Race(torch.device("cpu"), error_of, TOLERANCE, turns, float("inf"), {"quantize": INT8_TOLERANCE}).run(
        contenders
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.encoder_bench", description=__doc__)
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="default: float32 and bfloat16")
    parser.add_argument("--threads", action="append", type=int, help="default: 1 and 2")
    parser.add_argument("--work", action="append", choices=("inference", "training"), help="default: both")
    parser.add_argument("--way", action="append", choices=WAYS, help=f"default: {', '.join(ENCODER_WAYS)}")
    parser.add_argument("--only", action="append", metavar="TEXT", help="time the models whose names hold this text")
    parser.add_argument("--decoders", action="store_true", help="time decoders, in the ways that serve them")
    parser.add_argument("--seconds", type=float, default=1.5, help="for which stock is timed in each setting")
    options = parser.parse_args()
    warnings.filterwarnings("error", "vitops: a block runs uncompiled")
    ways = options.way or (DECODER_WAYS if options.decoders else ENCODER_WAYS)
    dtypes, works = options.dtype or ("float32", "bfloat16"), options.work or ("inference", "training")
    torch.manual_seed(0)
    for name, build, given in decoders() if options.decoders else encoders():
        if options.only and not any(text in name for text in options.only):
            continue
        table, model = Table("work", "dtype", "threads", "stock, ms", *ways, title=name, box=None), build().eval()
        for work, dtype, threads in itertools.product(works, dtypes, options.threads or (1, 2)):
            torch.compiler.reset()
            torch.set_num_threads(threads)
            inputs = {key: x.to(DTYPES[dtype]) if x.is_floating_point() else x for key, x in given.items()}
            stock = copy.deepcopy(model).to(DTYPES[dtype])
            first, *others = race(stock, inputs, ways, work == "training", options.seconds)
            ratios = [f"{first.seconds / each.seconds:.2f}" if each.seconds else each.note for each in others]
            table.add_row(work, dtype, str(threads), f"{first.seconds * 1e3:,.1f}", *ratios)
        plain_console().print(table)


if __name__ == "__main__":
    main()
