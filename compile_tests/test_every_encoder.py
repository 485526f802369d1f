"""Every base model that the installed transformers can build small and run, against itself after each of our calls.

`make test-encoders` prints how many are served in each way. The listed families have tests of their own.
"""

import copy
import importlib
import multiprocessing
import pkgutil
import re
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import torch

import vitops
from tests.support.any_model import model_and_inputs, outputs_of
from vitops.integrations.transformers.families import find_towers
from vitops.integrations.transformers.interface.selecting import attention_modules
from vitops.kernels import dispatch

WRONG, NOT_BUILT = "WRONG", "not run: its default config cannot be made small"
NOT_REACHED = "not run: its encoder needs inputs of its own"
_NOT_A_BASE = re.compile(r"For[A-Z]|PreTrained|Pretrained|Head|With|Backbone|Wrapper|LM")


def models_in(folder):
    import transformers

    package = importlib.import_module(f"transformers.models.{folder}")
    for file in pkgutil.iter_modules(package.__path__):
        with suppress(ImportError):
            if file.name.startswith("modeling_"):
                module = importlib.import_module(f"{package.__name__}.{file.name}")
                for name, kind in vars(module).items():
                    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
                    if is_model and kind.__module__ == module.__name__ and not _NOT_A_BASE.search(name):
                        yield kind


def check(model, inputs, expected):
    found = outputs_of(model, inputs)
    assert len(found) == len(expected), f"{len(found)} outputs for {len(expected)}"
    for ours, stock in zip(found, expected, strict=True):
        scale = stock.double().nan_to_num(posinf=0, neginf=0).abs().max() if stock.numel() else 0
        torch.testing.assert_close(ours, stock, rtol=0, atol=1e-3 * float(scale), equal_nan=True)


def verdict(stock, inputs):
    """What happened under `compile`. It raises if any of our calls has changed an output."""
    if inputs and attention_modules(stock):
        check(vitops.patch(copy.deepcopy(stock), attention_only=True), inputs, outputs_of(stock, inputs))
    try:
        model = vitops.patch(copy.deepcopy(stock))
    except ValueError:
        return "left alone: no block attends"
    if inputs is None:
        return "not run: a listed family" if find_towers(model) else NOT_REACHED
    expected = outputs_of(stock, inputs)
    check(model, inputs, expected)
    with mock.patch.object(dispatch, "attention", wraps=dispatch.attention) as ours:
        check(vitops.compile(model, backend="eager"), inputs, expected)
    account = vitops.describe(model)
    if cause := re.search(r"uncompiled, because ([^(\n]*)", account):
        compiled = f"some blocks run uncompiled, because {cause[1].strip()}"
    elif torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        compiled = "compiled"
    else:
        return NOT_REACHED
    if ours.called:
        return f"our attention; {compiled}"
    reason = "it makes no call of SDPA" if "no call of SDPA" in account else "its calls of SDPA have a bias"
    return f"its own attention, because {reason}; {compiled}"


def check_eager_weights(stock, inputs):
    """Attention maps must come out as stock's, however the model collects them."""
    stock.set_attn_implementation("eager")
    for options in ({}, {"output_attentions": True}):
        try:
            expected = outputs_of(stock, inputs | options)
            model = vitops.patch(copy.deepcopy(stock), attention_only=True)
        except Exception:
            return
        check(model, inputs | options, expected)


@torch.no_grad()
def walk(folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    verdicts = {}
    for kind in models_in(folder):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        if (built := model_and_inputs(kind))[0] is None:
            verdicts[kind.__name__] = NOT_BUILT
            continue
        try:
            with vitops.use_backend("cpu"):  # Left alone, calls this small would all go to SDPA.
                verdicts[kind.__name__] = verdict(*built)
                if built[1]:
                    check_eager_weights(*built)
        except Exception as error:
            verdicts[f"{kind.__name__} ({type(error).__name__}: {str(error)[:300]})"] = WRONG
    return verdicts


@pytest.mark.slow
def test_no_encoder_is_wrong(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Some default configs name a backbone or a kernel to download.
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    transformers = pytest.importorskip("transformers")
    folders = [each.name for each in pkgutil.iter_modules(transformers.models.__path__) if each.ispkg]
    by_verdict = defaultdict(list)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for verdicts in pool.map(walk, folders):
            for name, each in verdicts.items():
                by_verdict[each].append(name)
    for each, names in sorted(by_verdict.items()):
        print(f"{len(names):4} {each}: {', '.join(names)}\n")
    assert not by_verdict[WRONG]
    assert len(by_verdict["our attention; compiled"]) > 100
