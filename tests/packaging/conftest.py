import shutil

import pytest

from tests.support.docs import ROOT


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, in which a build may leave what it likes. The checkout's own library comes along."""
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "vitops", ignore=skipped)
