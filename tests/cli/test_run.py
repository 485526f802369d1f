"""`vitops run` runs a program as `python` does, and says at exit what it served."""

import os
import py_compile
import resource
import subprocess
import sys
import zipapp

import pytest

from tests.support.docs import ROOT
from tests.support.encoders import make_encoder
from vitops.cli import main

NO_MODEL = "vitops: this process loaded no model through transformers or timm\n"

# This is the command with empty modules in the place of all that needs torch, which would take seconds in each case.
WITHOUT_TORCH = f"""
import multiprocessing, sys, types
for name in ("vitops", "vitops.cli"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [{str(ROOT)!r} + "/" + name.replace(".", "/")]
for name in ("torch", "vitops.cli.run.summary", "vitops.integrations.loading.api"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].enable = sys.modules[name].print_at_exit = lambda *args: None
from vitops.cli import run
sys.exit(run.main(sys.argv[1:]))
"""

SHOWS_ITSELF = """
import sys
def annotated(x: int): pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(getattr(__loader__, "__name__", type(__loader__)), type(__builtins__), annotated.__annotations__)
print(vars(sys.modules["__main__"]) is globals(), sys.stdin.read())
"""
OUTLIVES_ITS_LAST_LINE = """
import atexit, pickle, sys, threading
class Point: pass
def show(where): print(where, type(pickle.loads(pickle.dumps(Point()))), sys.argv)
atexit.register(show, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), show("in a thread"))).start()
"""
SPAWNS = """
import concurrent.futures, multiprocessing
class Point: pass
def echo(point): return point
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(type(pool.submit(echo, Point()).result()) is Point)
"""
PROGRAMS = {
    "status": "raise SystemExit(7)",
    "no status": "raise SystemExit",
    "message": "raise SystemExit('bad input')",
    "error": "def fail(): 1 / 0\ntry: fail()\nexcept Exception as error: raise OSError(2, 'gone') from error",
    "import error": "import absent",
    "syntax error": "x = = 1",
    "interrupt": "raise KeyboardInterrupt",
    "own hook": "import sys\nsys.excepthook = lambda kind, error, where: print(kind, where.tb_lineno)\n1 / 0",
    "encoding": "# coding: latin-1\nprint(ascii('é'))",
    "threads and exit handlers": OUTLIVES_ITS_LAST_LINE,
    "finaliser": "class Last:\n    def __del__(self): print('freed')\nlast = Last()\nraise SystemExit(1)",
    "spawn": SPAWNS,
}


def outcome(folder, *words, stdin="input", **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, input=stdin, capture_output=True, text=True, timeout=600
    )
    return done.returncode, done.stdout, done.stderr


def assert_as_python(folder, *words, flags=(), stdin="input"):
    ours = outcome(folder, *flags, "-c", WITHOUT_TORCH, *words, stdin=stdin)
    assert ours == outcome(folder, *flags, *words, stdin=stdin)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "app").mkdir()
    for name in ("app/__main__.py", "app/tool.py", "-odd.py"):
        (folder / name).write_text(SHOWS_ITSELF)
    (folder / "fails.py").write_text("1 / 0")
    (folder / "link.py").symlink_to("app/tool.py")
    zipapp.create_archive(folder / "app", folder / "app.zip")
    py_compile.compile(folder / "app/tool.py", folder / "tool.pyc")
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "app/tool.py -- --compile -m x -h --",
        "./link.py",
        "tool.pyc",
        "-- -odd.py --",
        "app --help",
        "app.zip a",
        ".",
        "-m app.tool --compile",
        "-mapp a",
        "-m absent",
        "-m fails",
    ],
)
def test_each_way_to_name_a_program(project, line):
    assert_as_python(project, *line.split())


def test_a_program_on_stdin(project):
    assert_as_python(project, "-", "a", stdin=SHOWS_ITSELF)


@pytest.mark.parametrize("target", ["app/tool.py", "app"])
def test_isolated_mode(project, target):
    assert_as_python(project, target, flags=["-I"])


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_way_to_end(tmp_path, name):
    if name == "import error" and sys.version_info < (3, 11):
        pytest.skip("a bare `raise` restores the traceback, which then shows one frame of ours")
    (tmp_path / "script.py").write_text(PROGRAMS[name], "latin-1")
    assert_as_python(tmp_path, "script.py")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.py", "absent.py': [Errno 2] No such file or directory"),
        ("--compile", "required: SCRIPT\n"),
        ("-m", "required: SCRIPT\n"),
        ("--comp absent.py", "unrecognized arguments: --comp"),
    ],
)
def test_a_bad_command_line(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *line.split()])
    assert message in capsys.readouterr().err


SETS_VARIABLES = """
import builtins, os, resource, sys
print(resource.getrlimit(resource.RLIMIT_DATA), sys.stdout.errors)
print({"transformers", "huggingface_hub", "timm", "triton", "torch._dynamo"} & set(sys.modules))
os.environ["OMP_NUM_THREADS"] = "1"
import torch
os.environ["OMP_NUM_THREADS"] = "2"
import torch.nn
print(torch.get_num_threads(), torch.cuda.is_initialized(), builtins.__import__, flush=True)
if os.fork():
    os.wait()
"""


def test_a_script_that_loads_no_model(tmp_path):
    (tmp_path / "script.py").write_text(SETS_VARIABLES)
    variables = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": None, "PYTHONWARNINGS": "ignore"}
    printed = f"{resource.getrlimit(resource.RLIMIT_DATA)} strict\nset()\n1 False <built-in function __import__>\n"
    ours = outcome(tmp_path, "-m", "vitops", "run", "script.py", PYTHONIOENCODING="utf-8", **variables)
    assert ours == (0, printed, NO_MODEL)


LOADS_AND_FAILS = """
import io, os, sys
os.environ |= {"HF_HOME": "/elsewhere", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
import huggingface_hub, transformers
print(huggingface_hub.constants.HF_HOME)
for _ in range(2):
    transformers.ViTModel.from_pretrained(sys.argv[1])
sys.stderr = io.StringIO()
sys.exit(3)
"""


def test_a_script_that_loads_models_and_fails(tmp_path):
    name = "[red]my\nvit\x1b"
    make_encoder("vit").save_pretrained(tmp_path / name)
    (tmp_path / "script.py").write_text(LOADS_AND_FAILS)
    words = "-W", "error::UserWarning", "-m", "vitops", "run", "--compile", "script.py", name
    status, printed, errors = outcome(tmp_path, *words, PYTHONPATH=str(ROOT))
    assert (status, printed) == (3, "/elsewhere\n"), errors
    line = r"vitops: [red]my\nvit\x1b (ViTModel): blocks 0-2 of layers: attention patched, compiles at its first call"
    line += " (loaded 2 times)"
    assert errors.splitlines()[-1] == line


IMPORTS_ITS_OWN = """
import sys
import argparse, json.decoder, os, time
print([getattr(each, "OWN", None) for each in (argparse, json, json.decoder, os, time)])
sys.path.insert(0, "lib")
import pkgutil
print(pkgutil.OWN)
"""


def write_modules(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"OWN = {name!r}\nprint('running', OWN)")


@pytest.mark.parametrize("line", ["app/job.py", "app", "-m job", "-m argparse"])
def test_a_module_that_is_loaded_early_hides_none_of_the_scripts(tmp_path, line):
    folder = tmp_path if line.startswith("-m") else tmp_path / "app"
    write_modules(folder, "argparse.py", "json/__init__.py", "json/decoder.py", "os.py", "time.py")
    write_modules(tmp_path, "lib/pkgutil.py")
    for name in ("job.py", "__main__.py"):
        (folder / name).write_text(IMPORTS_ITS_OWN)
    # The installed command has its own folder first in the path, and not the current one.
    command = "import sys; sys.path[0] = 'bin'; import json.decoder\n" + WITHOUT_TORCH
    right = outcome(tmp_path, *line.split())
    assert right[0] == 0
    assert outcome(tmp_path, "-c", command, *line.split()) == right


COMPILES_BESIDE_ITS_OWN = """
import torch, vitops
import einops, random, statistics
x = torch.ones(4, 1, 8)
model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(8, 1, 8) for _ in range(2)))
vitops.compile(model, backend="eager")
import colorsys, profile
print(einops.OWN, random.OWN, statistics.OWN, profile.OWN, hasattr(colorsys, "OWN"))
"""


def test_vitops_keeps_its_own_modules(tmp_path):
    """To compile imports Dynamo, which imports `random` and `profile`."""
    names = "einops.py", "random.py", "statistics.py", "profile.py"
    write_modules(tmp_path / "app", *names)
    write_modules(tmp_path, "colorsys.py")
    (tmp_path / "app/job.py").write_text(COMPILES_BESIDE_ITS_OWN)
    status, printed, errors = outcome(tmp_path, "-m", "vitops", "run", "app/job.py", PYTHONPATH=str(ROOT))
    assert status == 0, errors
    assert printed.splitlines() == [*(f"running {name}" for name in names), " ".join([*names, "False"])]
