"""An install with no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

SCRIPT = """
import torch, vitops
x, offsets = torch.ones(3, 1, 4), torch.tensor([0, 3])
assert torch.equal(vitops.varlen_attention(x, x, x, offsets), x)
print(vitops.__file__, vitops.explain(vitops.varlen_attention, x, x, x, offsets))
"""


def test_without_a_compiler_sdpa_serves(request, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    # The checkout's own library comes along, and must stay out of the wheel.
    shutil.copytree(request.config.rootpath / "vitops", source / "vitops", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, request.config.rootpath.iterdir()):
        shutil.copy(file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    environment = os.environ | {"CXX": str(tmp_path / "no-compiler"), "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", build], cwd=source, env=environment, check=True, capture_output=True)

    (wheel,) = (source / "dist").iterdir()
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")
    ZipFile(wheel).extractall(site)
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, text=True)
    assert printed.startswith(str(site))
    assert "backend: sdpa" in printed
    assert "cpu: its C++ library was not built" in printed
