"""How far `vitops.quantize` moves the features of trained encoders from float32's, with and without a budget."""

import copy
from statistics import fmean

import torch
from transformers import AutoModel

import vitops
from tools.pictures import DOCLING, OTHERS, PROMPT, SAMPLES, as_pixels
from vitops.cli.bench.race import relative_error
from vitops.cli.demo.page import typeset_page
from vitops.cli.demo.reading import prepare
from vitops.cli.demo.subject import load_subject

BUDGET = 0.04
# Each checkpoint's side in pixels, and the mean and deviation by which it normalises them.
ENCODERS = {
    DOCLING: (512,),
    "facebook/dinov2-small": (224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "google/vit-base-patch16-224": (224,),
}


def features(encoder, pixels):
    return [encoder(each.to(encoder.dtype)).last_hidden_state for each in pixels.split(1)]


@torch.no_grad()
def main():
    for name, picture in ENCODERS.items():
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        if "vit-base" in name:  # Its checkpoint has no pooler, and a random one would sway the budget.
            model.pooler = None
        stock, pixels = getattr(model, "vision_model", model), as_pixels(OTHERS, *picture)
        samples = [{"pixel_values": each} for each in as_pixels(SAMPLES, *picture).split(1)]
        exact = features(stock, pixels)
        for way, dtype, options in (
            ("bfloat16", torch.bfloat16, None),
            ("int8", torch.float32, {}),
            ("int8 in bfloat16", torch.bfloat16, {}),
            (f"int8, max_error={BUDGET}", torch.float32, {"samples": samples, "max_error": BUDGET}),
        ):
            encoder = vitops.patch(copy.deepcopy(stock).to(dtype))
            encoder = encoder if options is None else vitops.quantize(encoder, **options)
            errors = list(map(relative_error, features(encoder, pixels), exact))
            count = "".join(line for line in vitops.describe(encoder).splitlines() if "linear layers" in line)
            each = ", ".join(f"{picture} {error:.1%}" for picture, error in zip(OTHERS, errors, strict=True))
            print(f"{name}, {way}: mean {fmean(errors):.1%}; {each}{count}", flush=True)
        encoder = vitops.patch(vitops.quantize(copy.deepcopy(stock)))
        moved = max(map(relative_error, features(encoder, pixels * (1 + 1e-6)), features(encoder, pixels)))
        print(f"{name}, int8: pixels that are a millionth larger move the features by up to {moved:.1%}")
        if name == DOCLING:
            subject = load_subject(name, torch.float32, pixels.device)
            tiles = prepare(subject, typeset_page(), PROMPT)["pixel_values"][0]
            worst = max(map(relative_error, features(encoder, tiles), features(vitops.patch(stock), tiles)))
            print(f"{name}, int8: the worst tile of the A4 page is {worst:.1%} off")


if __name__ == "__main__":
    main()
