import re

import torch

from vitops.cli import main
from vitops.kernels.choice import registry


def test_info(capsys, monkeypatch):
    monkeypatch.setitem(registry._unavailable, "triton", "ImportError: [red]broken")
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert torch.__version__ in text
    assert re.search(r"^cpu +yes +instruction set \w+", text, re.MULTILINE)
    assert re.search(r"^triton +no +ImportError: \[red\]broken", text, re.MULTILINE)
    assert all(re.search(f"^{backend.name} +(yes|no) ", text, re.MULTILINE) for backend in registry.backends())
