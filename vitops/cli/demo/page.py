"""The page that a document model reads by default. It is a whole one, since a scrap would understate decoding."""

import textwrap

from vitops.cli.demo.photos import Photo

_A4 = (1240, 1754)  # This is at 150 dots an inch.
_MARGIN, _FONT_SIZE, _LETTERS_IN_A_LINE = 130, 28, 74
# Abraham Lincoln's speech of 1863 is in the public domain.
_TITLE = "The Gettysburg Address"
_PARAGRAPHS = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal.",
    "Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived and so "
    "dedicated, can long endure. We are met on a great battle-field of that war. We have come to dedicate a portion "
    "of that field, as a final resting place for those who here gave their lives that that nation might live. It is "
    "altogether fitting and proper that we should do this.",
    "But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The brave "
    "men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. The "
    "world will little note, nor long remember what we say here, but it can never forget what they did here. It is "
    "for us the living, rather, to be dedicated here to the unfinished work which they who fought here have thus far "
    "so nobly advanced. It is rather for us to be here dedicated to the great task remaining before us, that from "
    "these honored dead we take increased devotion to that cause for which they gave the last full measure of "
    "devotion, that we here highly resolve that these dead shall not have died in vain, that this nation, under God, "
    "shall have a new birth of freedom, and that government of the people, by the people, for the people, shall not "
    "perish from the earth.",
)
TEXT = (_TITLE, *_PARAGRAPHS)


def typeset_page() -> Photo:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", _A4, "white")
    pen, body = ImageDraw.Draw(image), "\n\n".join(textwrap.fill(each, _LETTERS_IN_A_LINE) for each in _PARAGRAPHS)
    pen.text((_MARGIN, _MARGIN), _TITLE, "black", ImageFont.load_default(2 * _FONT_SIZE))
    pen.text((_MARGIN, 2 * _MARGIN), body, "black", ImageFont.load_default(_FONT_SIZE), spacing=_FONT_SIZE * 3 // 4)
    return Photo("an A4 page", _A4, image)
