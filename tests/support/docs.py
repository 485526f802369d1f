"""The code samples of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT)) for glob in ("*.md", "docs/*.md", "plugins/*/*.md") for path in sorted(ROOT.glob(glob))
]


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def samples(page, language="python"):
    return [text for found, text in blocks(page) if found == language]


def run_samples(page, **variables):
    """The Python samples of a page share their variables."""
    assert samples(page)
    for sample in samples(page):
        exec(sample, variables)
    return variables
