"""`vitops describe`, on folders that hold a config and nothing else."""

import json
import sys
from unittest import mock

import pytest

import vitops
from tests.support.models import make_model
from vitops.cli import main
from vitops.cli.describe.skeleton import build_without_weights

transformers = pytest.importorskip("transformers")

BERT = {"model_type": "bert", "architectures": ["BertModel"], "num_hidden_layers": 2}
OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
TIMM = {"architecture": "vit_tiny_patch16_224", "num_classes": 10, "pretrained_cfg": {}, "model_args": {"depth": 3}}


def describe(folder, config):
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")
    return main(["describe", str(folder)])


def only_line(capsys):
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    return error


def test_it_says_what_patch_does_to_the_real_model(tmp_path, capsys):
    model, folder = make_model(), tmp_path / "[bold]:cake:"
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    assert main(["describe", str(folder)]) == 0
    heading, *account, decoder = capsys.readouterr().out.splitlines()
    assert heading.startswith(f"Qwen2_5_VLForConditionalGeneration from {folder}")
    assert account == vitops.describe(vitops.patch(model)).splitlines()
    assert decoder == "model.language_model.layers: a decoder, which is left alone"


@pytest.mark.parametrize("config", [BERT, {"model_type": "bert", "num_hidden_layers": 2}, TIMM])
def test_no_weight_takes_memory(config):
    pytest.importorskip("timm")
    assert {each.device.type for each in build_without_weights("", config).parameters()} == {"meta"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (TIMM, "blocks 0-2: attention patched"),
        (TIMM | {"model_args": {"depth": 3, "pretrained": True, "checkpoint_path": "gone"}}, "blocks 0-2"),
        (BERT | OWN_CODE, "blocks 0-1: attention patched"),
        (BERT | {"attn_implementation": "eager"}, "left as it is, because attn_implementation='eager'"),
        (BERT | {"attn_implementation": "not a/kernel"}, "blocks 0-1: attention patched"),
        ({"model_type": "gpt2", "n_layer": 1}, "h: a decoder of GPT2Block\n  block 0: attention patched"),
    ],
)
def test_other_models(config, words, tmp_path, capsys):
    pytest.importorskip("timm")
    assert describe(tmp_path, config) == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (b"", "config.json: Expecting value"),
        (b"[]", "no JSON object"),
        (json.dumps(BERT).encode("utf-8-sig"), "save it as UTF-8 with no BOM"),
        (json.dumps(BERT).encode("utf-16"), "is not UTF-8"),
        ({}, "has no model_type"),
        ({"model_type": "unheard_of"}, "is a 'unheard_of', which transformers"),
        ({"model_type": "unheard_of"} | OWN_CODE, "needs code of its own"),
        (BERT | {"architectures": ["OwnBert"]} | OWN_CODE, "needs code of its own"),
        (BERT | {"num_hidden_layers": "two"}, "cannot build the model"),
        (TIMM | {"architecture": "local-dir:elsewhere"}, "which timm"),
    ],
)
def test_a_config_that_cannot_be_used(config, words, tmp_path, capsys):
    pytest.importorskip("timm")
    assert describe(tmp_path, config) == 2
    assert words in only_line(capsys)


def test_no_config(tmp_path, capsys):
    (tmp_path / "file").touch()
    for name, words in ((".", "config.json: No such file"), ("gone", "there is no folder"), ("file", "is a file")):
        assert main(["describe", str(tmp_path / name)]) == 2
        assert words in only_line(capsys)


def test_a_name_on_the_hub(tmp_path, capsys, monkeypatch):
    from huggingface_hub.errors import RepositoryNotFoundError

    (tmp_path / "fetched").write_text(json.dumps(BERT))
    download = mock.Mock(side_effect=[RepositoryNotFoundError("404", response=mock.MagicMock()), tmp_path / "fetched"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert main(["describe", "someone/wrong"]) == 2
    assert "someone/wrong, and the hub shows no model" in only_line(capsys)
    assert main(["describe", "someone/right"]) == 0
    assert download.call_args_list == [mock.call(f"someone/{name}", "config.json") for name in ("wrong", "right")]


@pytest.mark.parametrize(("package", "config"), [("transformers", BERT), ("timm", TIMM)])
def test_a_missing_package(package, config, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert describe(tmp_path, config) == 2
    assert f"pip install {package}" in only_line(capsys)
