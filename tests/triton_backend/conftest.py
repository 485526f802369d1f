import pytest

from vitops.testing._triton_interpreter import repaired

pytest.importorskip("triton")


@pytest.fixture
def repairs():
    with repaired():
        yield
