"""Time a prompt and a step of decoders: stock, patched and in int8. All but granite-docling have random weights."""

import argparse
import copy
import statistics
import time
from itertools import pairwise
from unittest import mock

import torch
import transformers
from rich.console import Console
from rich.table import Table

import vitops
from tools.page_readers import Stopwatch
from tools.pictures import DOCLING
from vitops.kernels.cpu import library

STEPS = 12


def docling():
    return transformers.AutoModelForImageTextToText.from_pretrained(DOCLING)


def qwen():
    """Qwen2.5-VL-3B's widths and M-RoPE, with 4 of its 36 layers."""
    text = {"hidden_size": 2048, "intermediate_size": 11008, "num_attention_heads": 16, "num_key_value_heads": 2}
    text |= {
        "num_hidden_layers": 4,
        "vocab_size": 151936,
        "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]},
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def tiny_llama():
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, **sizes))


def bart():
    sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(d_model=768, **sizes))


# Each has a model, and the rows and tokens of its prompt.
DECODERS = {
    "granite-docling": (docling, 1, 1000),
    "granite-docling, 4 pages": (docling, 4, 1000),
    "Qwen2.5-VL-3B, 4 layers": (qwen, 1, 500),
    "Llama, 256 wide": (tiny_llama, 1, 20),
    "distilgpt2": (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), 1, 50),
    "BART-base": (bart, 1, 500),
    "T5-small": (
        lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0)),
        1,
        100,
    ),
}


def timed(model, ids):
    """The seconds to the first token, and those of a step."""
    times, start = Stopwatch(), time.perf_counter()
    lengths = {"max_new_tokens": STEPS + 1, "min_new_tokens": STEPS + 1}
    model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), **lengths, do_sample=False, use_cache=True, streamer=times
    )
    return times[1] - start, statistics.median(b - a for a, b in pairwise(times[1:]))


def share_of_memory_rate(model, ids):
    """The rate at which our kernels read a step's weights and cache, over that at which PyTorch sums a large tensor."""
    loaded, spent, block = library.load(), [], torch.ones(1 << 27)

    def timing(kernel):
        def run(fields):
            start = time.perf_counter()
            status = kernel(fields)
            spent.append(time.perf_counter() - start)
            return status

        return run

    cache = model(input_ids=ids, use_cache=True, logits_to_keep=1).past_key_values
    layers = [
        each
        for part in (model.get_decoder(), model.lm_head)
        for each in part.modules()
        if isinstance(each, torch.nn.Linear)
    ]
    size = sum(getattr(each.weight, "codes", each.weight).nbytes for each in layers)
    size += sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)
    shares = []
    with mock.patch.multiple(loaded, linear=timing(loaded.linear), cached=timing(loaded.cached)):
        for _ in range(STEPS):
            spent.clear()
            model(input_ids=ids[:, :1], past_key_values=cache)
            start = time.perf_counter()
            block.sum()
            shares.append(size / sum(spent) * (time.perf_counter() - start) / block.nbytes)
    return statistics.median(shares)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", action="append", choices=["bfloat16", "float32", "float16"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3, help="the contenders take turns, and the best time counts")
    parser.add_argument("--only", default="", help="a part of the decoders' names")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    table = Table(
        "decoder", "dtype", "stock's step, ms", "step: patch, int8", "prompt: patch, int8", "of memory's rate"
    )
    for name, (make, *shape) in (each for each in DECODERS.items() if arguments.only in each[0]):
        built, ids = make().eval(), torch.randint(100, 8000, shape)
        for dtype in arguments.dtype or ["bfloat16", "float32"]:
            stock = copy.deepcopy(built).to(getattr(torch, dtype))
            ours = [
                vitops.patch(copy.deepcopy(stock)),
                vitops.patch(vitops.quantize(copy.deepcopy(stock), decoders=True)),
            ]
            runs = torch.tensor([[timed(each, ids) for each in (stock, *ours)] for _ in range(arguments.runs)]).amin(0)
            prompts, steps = (", ".join(f"{each:.2f}" for each in ratios) for ratios in (runs[0] / runs[1:]).T)
            shares = [f"{share_of_memory_rate(each, ids):.0%}" for each in ours if make in (docling, qwen)]
            table.add_row(name, dtype, f"{1000 * runs[0, 1]:.1f}", steps, prompts, ", ".join(shares))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
