"""Other libraries' private names stay in `vitops/_internals`, and one that goes missing costs only its feature."""

import ast
import subprocess
import sys

import pytest
import torch

from tests.support.docs import ROOT
from vitops._internals import torch as torch_internals
from vitops._internals import transformers as transformers_internals
from vitops._internals.private import Private


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(path, our_names):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in our_names:
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] in ("torch", "transformers") and any(map(is_private, parts)):
                    yield ".".join(parts)


def defined_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_private_name_is_used_elsewhere():
    # These two stand in for parts of Triton and of vLLM, and so are written against their insides.
    exempt = ("_internals", "_triton_interpreter.py", "vllm")
    paths = [path for path in ROOT.glob("vitops/**/*.py") if not set(exempt) & set(path.relative_to(ROOT).parts)]
    ours = {name for path in paths for name in defined_in(path)} | {"_replace", "_asdict", "_fields"}  # a named tuple's
    ours.add("_vitops")  # the namespace of the helpers for ONNX
    found = {f"{path.name}: {name}" for path in paths for name in private_uses(path, ours)}
    assert not found


@pytest.mark.parametrize("module", [torch_internals, transformers_internals])
def test_the_installed_releases_have_them_all(module):
    pytest.importorskip("transformers")
    missing = [reason for each in vars(module).values() if isinstance(each, Private) and (reason := each.why_missing())]
    assert not [each for each in missing if torch.__version__ >= "2.10" or "force_non_lazy_backward" not in each]


WITHOUT_NAMES = """
import pkgutil, sys, warnings
import torch

gone, resolve = sys.argv[1:], pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path + "_gone" * any(name in path for name in gone))
warnings.simplefilter("always")
import vitops
from tests.support.towers import *

stock, tower = stock_and_copy()
inputs = make_inputs(stock)
vitops.compile(tower, backend="aot_eager")
assert_near(gradients(tower, inputs), gradients(stock, inputs))
assert_near(run(tower, inputs, output_hidden_states=True), run(stock, inputs, output_hidden_states=True))
with vitops.use_backend("sdpa"):
    assert_near(gradients(tower, inputs), gradients(stock, inputs))
try:
    vitops.export(tower)
except RuntimeError as error:
    print(error)
"""


def test_a_release_that_has_none_of_them():
    transformers = pytest.importorskip("transformers")
    command = [sys.executable, "-c", WITHOUT_NAMES, "torch", "transformers"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"torch {torch.__version__} has no torch.fx.experimental._config.backed_size_oblivious" in result.stdout
    assert f"transformers {transformers.__version__} has no" in result.stderr
    assert "so the ops of vitops do not work under torch.func" in result.stderr
