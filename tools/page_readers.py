"""One contender of the page race, in a process of its own. OpenVINO's runs in the peers' environment, without vitops.

It reads the race's folder, and prints a line of JSON: the text, the tokens, and the seconds to the first and the last.
"""

import json
import shutil
import sys
import time
from pathlib import Path

import torch

MAX_TOKENS = 800


class Stopwatch(list):
    """A streamer, to which `generate` hands the prompt and then each token."""

    def put(self, _):
        self.append(time.perf_counter())

    def end(self):
        pass


def with_vitops(folder, checkpoint, dtype, *calls):
    from transformers import AutoModelForImageTextToText

    import vitops

    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=getattr(torch, dtype))
    for call in calls:
        getattr(vitops, call)(model, **{"decoders": True} if call == "quantize" else {})
    return model


def with_openvino(folder, checkpoint, group=None):
    """In bfloat16 where the processor has it. With `group`, in int8, with activations rounded in such groups."""
    from optimum.intel import OVModelForVisualCausalLM

    floats, int8 = folder / "openvino", folder / "openvino-int8"
    if not floats.exists():
        OVModelForVisualCausalLM.from_pretrained(
            checkpoint, export=True, compile=False, load_in_8bit=False
        ).save_pretrained(floats)
    if group and not int8.exists():
        _compress(floats, int8)
    options = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = group or "0"
    model = OVModelForVisualCausalLM.from_pretrained(int8 if group else floats, ov_config=options)
    # optimum-intel 2.4 hands this tower shifted positions. Every tile of the page is whole.
    tower = model.vision_embeddings.forward
    model.vision_embeddings.forward = lambda patch_position_ids, **rest: tower(
        patch_position_ids=torch.arange(patch_position_ids.shape[1]).expand_as(patch_position_ids).contiguous(), **rest
    )
    return model


def _compress(floats, int8):
    """The blocks and the output head, as vitops does."""
    import nncf
    import openvino

    shutil.copytree(floats, int8, ignore=shutil.ignore_patterns("openvino_language_*", "openvino_vision_*"))
    scope = nncf.IgnoredScope(patterns=[r"^(?!.*(layers\.\d|lm_head)).*"])
    for name in ("openvino_language_model.xml", "openvino_vision_embeddings_model.xml"):
        model = nncf.compress_weights(openvino.Core().read_model(floats / name), ignored_scope=scope)
        openvino.save_model(model, int8 / name, compress_to_fp16=False)


def main():
    from transformers import AutoTokenizer

    library, folder, checkpoint, *settings = sys.argv[1:]
    torch.set_num_threads(1)
    model = {"vitops": with_vitops, "openvino": with_openvino}[library](Path(folder), checkpoint, *settings)
    inputs = torch.load(Path(folder, "page.pt"))
    # The first reading loads or compiles the kernels. Stock has none.
    for limit in [2] * (library != "vitops" or len(settings) > 1) + [MAX_TOKENS]:
        times, start = Stopwatch(), time.perf_counter()
        ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False, use_cache=True, streamer=times)
    tokens = ids[0, inputs["input_ids"].shape[1] :]
    text = AutoTokenizer.from_pretrained(checkpoint).decode(tokens)
    print(json.dumps({"text": text, "tokens": len(tokens), "first": times[1] - start, "last": times[-1] - start}))


if __name__ == "__main__":
    main()
