import pytest
import torch
from torch._dynamo.utils import counters


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()


@pytest.fixture
def graphs():
    """Call it for the number of graphs that Dynamo has made in this test."""
    return lambda: counters["stats"]["unique_graphs"]
