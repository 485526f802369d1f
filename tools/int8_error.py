"""What torchao's dynamic int8 costs trained granite-docling: in its tower's features, and in the text that it reads."""

import copy
import difflib

import torch
from PIL import Image, ImageDraw, ImageFont
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

import vitops
from vitops.cli.bench.race import relative_error
from vitops.cli.demo.photos import Photo, read_photos
from vitops.cli.demo.reading import prepare, read
from vitops.cli.demo.subject import load_subject

_LINES = ["Invoice 20418, due on 3 March", "12 brackets at 4.75 each: 57.00", "Delivery to Quay 9 before noon"]


def pages():
    drawn = Image.new("RGB", (1000, 240), "white")
    ImageDraw.Draw(drawn).text((50, 40), "\n".join(_LINES), "black", ImageFont.load_default(26), spacing=14)
    return [Photo("drawn", drawn.size, drawn), next(each for each in read_photos([]) if each.name == "page")]


def reading(model, inputs):
    features = []
    with model.model.vision_model.register_forward_hook(lambda module, args, outputs: features.append(outputs[0])):
        tokens = read(model, inputs, 128).tokens
    return features[0], tokens


def main():
    subject = load_subject("ibm-granite/granite-docling-258M", torch.float32, torch.device("cpu"))
    subject.processor.image_processor.size.longest_edge = 1024
    models = {name: copy.deepcopy(subject.model).bfloat16() for name in ("bfloat16", "int8")}
    quantize_(
        models["int8"].model.vision_model.encoder, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    )
    for model in models.values():
        vitops.compile(model)
    for page in pages():
        inputs = prepare(subject, page, "Convert this page to docling.")
        exact_features, exact_tokens = reading(subject.model, inputs)
        exact_text = subject.processor.decode(exact_tokens, skip_special_tokens=True)
        print(f"{page.name}, float32: {exact_text!r}")
        for name, model in models.items():
            features, tokens = reading(model, inputs)
            text = subject.processor.decode(tokens, skip_special_tokens=True)
            same = difflib.SequenceMatcher(None, text, exact_text, autojunk=False).ratio()
            error = relative_error(features, exact_features)
            print(f"  {name}: features off by {error:.1%}; text {same:.1%} the same: {text!r}")


if __name__ == "__main__":
    main()
