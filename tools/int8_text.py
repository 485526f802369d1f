"""granite-docling's character error rate on ten pages that are drawn here, in bfloat16 and in int8."""

import copy
import textwrap

import numpy as np
import torch
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import vitops
from tools.pictures import DOCLING, PROMPT
from tools.texts import edits, plain
from vitops.cli.demo.photos import Photo
from vitops.cli.demo.reading import prepare, read
from vitops.cli.demo.subject import load_subject

MAX_TOKENS = 600
# Each page's font, its size in pixels, what is done to the picture, and its paragraphs. The first is the heading.
PAGES = (
    ("DejaVu Sans", 24, "clean", "Invoice 20418|Twelve steel brackets at 4.75 each come to 57.00, and 40 anchor bolts at 0.62 come to 24.80.|Payment of 81.80 is due on 3 March. Deliver to Quay 9 before noon, and quote order KX-7731."),
    ("DejaVu Serif", 22, "clean", "Tides in narrow bays|A bay that narrows toward its head gathers the rising water into less and less room, so the range of the tide grows along it.|Where the natural period of the bay is close to twelve and a half hours, each tide reinforces the one before, and the range can pass ten metres."),
    ("DejaVu Sans Mono", 19, "clean", "Server log summary|At 02:14:07 worker 3 lost its lease and restarted. It served 18,240 requests before then, with a median of 41 ms.|Disk usage rose from 63% to 71% overnight. Rotate the logs weekly, and keep 14 copies."),
    ("STIXGeneral", 17, "clean", "Terms of the loan|The borrower shall repay the principal in thirty-six equal monthly instalments, each due on the first working day of the month.|Interest accrues at 5.25 percent a year on the unpaid balance. Early repayment carries no fee, provided that ten days of notice are given in writing."),
    ("DejaVu Serif", 23, "blurred", "Barley soup|Soften two onions and three carrots in butter. Add 150 g of pearl barley and 1.5 litres of stock, and simmer for fifty minutes.|Season with thyme, salt and a spoon of vinegar. It keeps for three days and thickens as it stands."),
    ("DejaVu Sans", 22, "tilted", "Notice to residents|The water supply to buildings 4 to 11 will be shut off on Tuesday from 8:30 until about 15:00 while a valve is replaced.|Please fill a kettle beforehand. If the water runs brown afterwards, let the cold tap run for five minutes."),
    ("STIXGeneral", 26, "noisy", "Field notes|We counted 212 terns on the outer spit at dawn, against 187 last week. Nine nests held three eggs and the rest held two.|Wind was north-west, force 4, with showers. A fox had crossed the causeway during the night."),
    ("DejaVu Sans", 23, "inverted", "Quarterly goals|Cut the time from order to dispatch from 3.2 days to 2.5, and hold returns under 4% of sales.|Hire two packers by June, and move the fastest 200 items to the shelves nearest the door."),
    ("DejaVu Serif", 22, "faded", "Horaires du musée|Le musée est ouvert du mardi au dimanche, de 10 h à 18 h. La dernière entrée se fait trente minutes avant la fermeture.|Les visites guidées durent une heure et coûtent 12 euros par personne."),
    ("DejaVu Sans", 14, "clean", "Care and safety|Unplug the unit before cleaning it. Wipe the housing with a damp cloth, and never immerse the base. Replace the filter after 400 hours of use.|Rated 220 to 240 V, 50 Hz, 65 W. Keep it at least 30 cm from walls and curtains. The warranty lasts 24 months from the date of purchase."),
)  # fmt: skip


def drawn(family, size, wear, text):
    page, top, path = Image.new("L", (1024, 768), 255), 40, font_manager.findfont(family)
    for index, paragraph in enumerate(text.split("|")):
        font = ImageFont.truetype(path, size if index else size * 3 // 2)
        for line in textwrap.wrap(paragraph, int(860 * len(paragraph) / font.getlength(paragraph))):
            ImageDraw.Draw(page).text((60, top), line, 0, font)
            top += font.size * 3 // 2
        top += size
    noise = np.random.default_rng(0).normal(0, 25, page.size[::-1])
    worn = {
        "clean": page,
        "blurred": page.filter(ImageFilter.GaussianBlur(1.3)),
        "tilted": page.rotate(2, Image.Resampling.BICUBIC, fillcolor=255),
        "noisy": Image.fromarray((np.array(page) + noise).clip(0, 255).astype(np.uint8)),
        "inverted": page.point(lambda value: 255 - value),
        "faded": page.point(lambda value: 150 + value // 3),
    }
    return Photo(wear, page.size, worn[wear].convert("RGB"))


def main():
    subject = load_subject(DOCLING, torch.bfloat16, torch.device("cpu"))
    models = {"bfloat16": subject.model, "int8 tower": vitops.quantize(copy.deepcopy(subject.model))}
    models["int8"] = vitops.quantize(copy.deepcopy(subject.model), decoders=True)
    wrong, characters = dict.fromkeys(models, 0), sum(len(plain(page[-1])) for page in PAGES)
    for model in models.values():
        vitops.compile(model)
    for page in PAGES:
        inputs = prepare(subject, drawn(*page), PROMPT)
        for name, model in models.items():
            tokens = read(model, inputs, MAX_TOKENS).tokens
            text = plain(subject.processor.decode(tokens))
            count = edits(text, plain(page[-1]))
            wrong[name] += count
            ending = ", and it never ended" if len(tokens) == MAX_TOKENS else ""
            print(f"{page[-1].partition('|')[0]}, {name}: {count} characters wrong{ending}", flush=True)
            if count:
                print(f"    {text[:400]!r}")
    for name, count in wrong.items():
        print(f"{name}: {count} of {characters:,} characters wrong, {count / characters:.2%}")


if __name__ == "__main__":
    main()
