import pytest

from vitops.cli import main
from vitops.kernels import dispatch

ONLY_ROTARY = ["opcheck", "--op", "rotary", "--dtype", "float32"]


def test_only_what_is_asked_for_runs(capsys):
    assert main([*ONLY_ROTARY, "--op", "grid_positions", "--op", "rotary"]) == 0
    assert "2 passed, 0 failed, 0 declined" in capsys.readouterr().out


def test_a_kernel_that_disagrees_with_its_fake_fails(capsys, monkeypatch):
    rotary = dispatch.rotary
    monkeypatch.setattr(dispatch, "rotary", lambda *given: [x.mT.contiguous().mT for x in rotary(*given)])
    assert main(ONLY_ROTARY) == 1
    output = capsys.readouterr().out
    assert "but its fake's are" in output
    assert "opcheck of rotary (float32" in output


def test_unknown_op(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["opcheck", "--op", "attention"])
    assert "varlen_attention" in capsys.readouterr().err
