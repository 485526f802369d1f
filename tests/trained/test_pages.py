"""Each page's samples run as they stand, as one script, on the trained models that they load."""

import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT, samples

pytestmark = pytest.mark.slow

TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"


def output_of(page, folder, *launcher):
    (folder / "page.py").write_text("\n".join(samples(page)))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = sys.executable, "-W", "error:vitops", *launcher, "page.py"
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def test_the_readme_prints_what_it_shows(tmp_path):
    assert samples("README.md", "text")[1].strip(". \n") in output_of("README.md", tmp_path)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("compile", ""),
        ("export", ""),
        ("int8", "on the worst of 1 sample"),
        ("models", "blocks 0-11: attention patched"),
    ],
)
def test_a_page(name, printed, tmp_path):
    assert printed in output_of(f"docs/{name}.md", tmp_path)


def test_the_page_on_several_processes(tmp_path):
    output_of("docs/distributed.md", tmp_path, *TORCHRUN)
