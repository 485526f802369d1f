"""Optional packages that are there but do not work. Imports are remembered, so each has a process of its own."""

import re

import pytest

from tests.support.fresh import output_of

SCRIPT = """
import sys, torch, vitops
assert not {"triton", "flash_attn"} & set(sys.modules)
from vitops.cli import main
from vitops.kernels import devices

# The flash backends then take the CPU for a GPU, and look for their packages.
devices.architecture = lambda device: "sm_90"
x, offsets = torch.ones(3, 1, 8, dtype=torch.float16), torch.tensor([0, 3])
assert torch.equal(vitops.varlen_attention(x, x, x, offsets), x)
for name in ("triton", "flash_attn"):
    try:
        with vitops.use_backend(name):
            vitops.varlen_attention(x, x, x, offsets)
    except RuntimeError as error:
        print(error)
main(["info"])
"""

BROKEN = {
    "raising": (
        {"flash_attn/__init__.py": "raise OSError('undefined symbol')", "triton/__init__.py": "1 / 0"},
        "OSError: undefined symbol",
        "ZeroDivisionError",
    ),
    "incomplete": (
        {"flash_attn/__init__.py": "import flash_attn.layers", "triton/__init__.py": "__version__ = '3.6.0'"},
        "No module named 'flash_attn.layers'",
        "No module named 'triton.",
    ),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_another_backend_serves_and_info_says_why(kind, tmp_path):
    files, *causes = BROKEN[kind]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    output = output_of(SCRIPT, path=[tmp_path], TRITON_INTERPRET="1", COLUMNS="999")
    for name, cause in zip(("flash_attn", "triton"), causes, strict=True):
        assert re.search(f"^backend '{name}' declines this call: .*{cause}", output, re.MULTILINE)
        assert re.search(f"^{name} +no .*{cause}", output, re.MULTILINE)
