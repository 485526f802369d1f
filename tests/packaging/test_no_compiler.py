import os
import subprocess
import sys
from zipfile import ZipFile

from tests.support.fresh import output_of

SCRIPT = """
import torch, vitops.cli
x, offsets = torch.ones(3, 1, 4), torch.tensor([0, 3])
assert torch.equal(vitops.varlen_attention(x, x, x, offsets), x)
print(vitops.__file__, vitops.explain(vitops.varlen_attention, x, x, x, offsets).backend)
vitops.cli.main(["info"])
"""


def test_sdpa_serves_and_info_says_why(source, tmp_path):
    site = tmp_path / "site"
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    environment = os.environ | {"CXX": str(tmp_path / "no-compiler")}
    subprocess.run([sys.executable, "-c", build], cwd=source, env=environment, check=True, capture_output=True)

    (wheel,) = (source / "dist").iterdir()
    ZipFile(wheel).extractall(site)
    printed = output_of(SCRIPT, path=[site], COLUMNS="999")
    assert printed.startswith(f"{site}/vitops/__init__.py sdpa")
    assert "its C++ library was not built" in printed
