import pytest

from tests.support.interpreter import interpreting

pytest.importorskip("triton")


@pytest.fixture
def repairs():
    with interpreting():
        yield
