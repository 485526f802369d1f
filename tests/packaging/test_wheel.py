"""The wheel that the sdist builds, and installs as a user makes them. Each runs from outside the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
from zipfile import ZipFile

import pytest

import vitops
from tests.support.docs import ROOT, samples
from vitops.cli.options import DTYPES
from vitops.testing._samples import op_names

TOP_LEVEL = {"vitops", f"vitops-{vitops.__version__}.dist-info"}
SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["expecttest", "hypothesis", "pytest", "transformers"]))
import vitops.cli
print(vitops.__file__)
assert vitops.cli.main("check --backend cpu --case fused --dtype bfloat16".split()) == 0
assert vitops.cli.main("opcheck --op rotary_attention --dtype float32".split()) == 0
"""


def output_of(*command, cwd, **variables):
    the_suites_own = "TRITON_INTERPRET", "COMPILER_PATH"
    environment = {name: value for name, value in os.environ.items() if name not in the_suites_own} | variables
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def build(source, folder, **variables):
    """The sdist, and from that the wheel."""
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source, **variables)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build(source, tmp_path_factory.mktemp("dist"))


def assert_serves(python, wheel, folder):
    ZipFile(wheel).extractall(folder / "site")
    assert output_of(python, "-c", SCRIPT, cwd=folder, PYTHONPATH="site").startswith(f"{folder}/site/vitops/")


def test_wheel(source, tmp_path):
    """One test, so that parallel workers do not each build it."""
    wheel = build(source, tmp_path / "dist", CXXFLAGS="-O0")  # every other test runs the optimised library
    assert wheel.name.endswith(f"-py3-none-{re.sub('[-.]', '_', sysconfig.get_platform())}.whl")
    files = ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in files} == TOP_LEVEL
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("vitops/**/*.py")}
    others = {"vitops/py.typed", "vitops/kernels/cpu/libvitops_cpu.so"}
    assert {name for name in files if name.startswith("vitops/")} == modules | others
    assert_serves(sys.executable, wheel, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("environment", sorted(ROOT.glob(".venv-torch-*")), ids=lambda path: path.name)
def test_the_same_wheel_serves_each_environment_of_test_versions(wheel, environment, tmp_path):
    assert_serves(environment / "bin/python", wheel, tmp_path)


@pytest.mark.slow
def test_pip_installs_run_the_readmes_sample_and_the_demo(wheel, tmp_path):
    def run(program, *arguments):
        return output_of(tmp_path / "venv/bin" / program, *arguments, cwd=tmp_path)

    output_of(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("pip", "install", "--no-compile", wheel)
    assert f"\n{len(op_names()) * len(DTYPES)} passed, 0 failed" in run("vitops", "opcheck")
    for requirement in (f"{wheel}[demo]", f"git+{ROOT.as_uri()}"):
        run("pip", "uninstall", "--yes", "vitops")
        run("pip", "install", "--no-compile", requirement)
        files = run("pip", "show", "--files", "vitops").partition("Files:")[2].split()
        assert {name.partition("/")[0] for name in files if not name.endswith("/bin/vitops")} == TOP_LEVEL
        assert samples("README.md", "text")[1].strip(". \n") in run("python", "-c", *samples("README.md"))
    assert re.search(r"attention backend\W+sdpa\W+sdpa\W+cpu\W", run("vitops", "demo"))
