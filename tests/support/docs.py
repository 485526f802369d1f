"""Run the samples of a page of the docs. They share their variables."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_samples(page, **variables):
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert samples
    for sample in samples:
        exec(sample, variables)
    return variables
