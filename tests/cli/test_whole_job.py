"""`vitops demo --model` for a model that reads pages."""

import re
from collections import defaultdict

import pytest
import torch

import vitops
from vitops.cli import main
from vitops.cli.demo import contenders
from vitops.cli.demo.contenders import Outcome
from vitops.cli.demo.reading import Reading
from vitops.cli.demo.whole_job import break_even

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny Idefics3 with random weights, which never ends its text."""
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({f"word{index}": index for index in range(8)}, unk_token="word0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template="<image>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        text_config=sizes | {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": None},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("reader")
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def rows(printed):
    lines = [[cell.strip() for cell in re.split("[│┃|]", line)[1:-1]] for line in printed.splitlines()]
    return {cells[0]: cells[1:] for cells in lines if cells}


def compile_with(backend, monkeypatch):
    """Inductor would take a minute."""
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: stock(function, **options | {"backend": backend}))
    monkeypatch.setattr(contenders, "in_new_process", contenders.do_job)


def outcome(start_up, first_token, tokens=(1, 2)):
    return Outcome(start_up, [Reading(list(tokens), False, first_token / 2, first_token, first_token + 10)])


def test_each_way_is_what_its_heading_says(checkpoint, capsys, monkeypatch):
    readings, read = defaultdict(list), contenders.read

    def noting(model, *arguments):
        reading = read(model, *arguments)
        readings[vitops.describe(model)].append(reading)
        return reading

    monkeypatch.setattr(contenders, "read", noting)
    compile_with("eager", monkeypatch)
    assert main(["demo", "--model", checkpoint, "--max-tokens", "3", "--int8"]) == 0
    marks = "int8", "; compiled", "attention patched"
    assert [[mark in account for mark in marks] for account in readings] == [
        [True, True, True],
        [False, True, True],
        [False, False, True],
        [False, False, False],
    ]
    for _, _, page in readings.values():  # One tile has compiled all that the page needs, so it is read once.
        assert 0 < page.seconds_in_tower < page.seconds_to_first_token < page.seconds
    printed = capsys.readouterr().out
    assert rows(printed)["tokens"] == ["3, cut"] * 4
    assert rows(printed)["same text"][:3] == ["-", "yes", "yes"]
    assert "an A4 page" in printed
    assert "cut short at --max-tokens 3" in printed


def test_the_table(checkpoint, capsys, monkeypatch):
    found = {"stock": outcome(1, 10), "patch": outcome(2, 5), "compile": outcome(30, 4, tokens=(1, 3))}
    monkeypatch.setattr(contenders, "in_new_process", lambda way, job: found[way])
    assert main(["demo", "--model", checkpoint]) == 0
    printed = capsys.readouterr().out
    assert rows(printed) == {
        "": ["stock", "patch", "compile"],
        "tower": ["5.0 s", "2.5 s 2.00x", "2.0 s 2.50x"],
        "first token": ["10.0 s", "5.0 s 2.00x", "4.0 s 2.50x"],
        "whole page": ["20.0 s", "15.0 s 1.33x", "14.0 s 1.43x"],
        "tokens": ["2", "2", "2"],
        "same text": ["-", "yes", "no: 1 token"],
        "start-up": ["1.0 s", "2.0 s", "30.0 s"],
        "beats stock after": ["-", "1 page", "5 pages"],
        "beats patch after": ["-", "-", "28 pages"],
    }
    assert "word1 word2\n\ncompile has 'word3' where stock has 'word2'\n" in printed
    assert "cut short" not in printed


@pytest.mark.parametrize(("first_token", "expected"), [(11, "never"), (10, "never"), (9.9, "never"), (9, "20 pages")])
def test_a_gain_within_the_noise_never_pays(first_token, expected):
    assert break_even(outcome(20, first_token), outcome(0, 10)) == expected


def test_no_compiler(checkpoint, capsys, monkeypatch):
    def no_toolchain(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    compile_with(no_toolchain, monkeypatch)
    assert main(["demo", "--model", checkpoint]) == 2
    assert capsys.readouterr().err.endswith("torch.compile does not work on cpu here: No working C++ compiler found\n")
