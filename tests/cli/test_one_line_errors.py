import os
import resource
import subprocess
import sys

import pytest
import torch

from tests.support.docs import ROOT
from vitops.cli import main


def only_line(capsys):
    printed = capsys.readouterr()
    assert not printed.out
    (line,) = printed.err.splitlines()
    return line


@pytest.mark.parametrize("path", ["/proc/run.json", "/proc/version/run.json", "x" * 300])
def test_a_json_path_that_cannot_be_written(path, capsys):
    assert main(["bench", "--json", path]) == 2
    assert f"cannot write --json {path}" in only_line(capsys)


def test_the_check_of_a_json_path_leaves_it_as_it_was(tmp_path):
    (tmp_path / "old.json").write_text("kept")
    for name in ("old.json", "new.json"):
        assert main(["bench", "--json", str(tmp_path / name), "--backend", "unknown"]) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}


def test_a_file_name_that_is_not_utf8(tmp_path, capsys):
    pytest.importorskip("transformers")
    assert main(["demo", str(tmp_path / os.fsdecode(b"caf\xe9.png"))]) == 2
    assert "caf\\udce9.png: No such file" in only_line(capsys)


def test_such_a_name_can_be_printed():
    script = "from vitops.cli import info, main; info.run = lambda _: print('caf\\udce9') or 0; main(['info'])"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    )
    assert printed == b"caf\\udce9\n"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="no limit is set beside an accelerator")
def test_sizes_that_need_more_memory_than_there_is(capsys, monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**21, "SC_PAGE_SIZE": 4096}.get)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    options = ["--workload", "windows", "--patches", "100000", "--head-size", "1024", "--peer", "sdpa-loop"]
    assert main(["bench", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "need more memory than there is" in line
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits
