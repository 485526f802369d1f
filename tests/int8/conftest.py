import pytest

# A device with no int8 kernel says so, and is tested all the same.
SLOW_DEVICE = pytest.mark.filterwarnings("ignore:vitops. int8 layers save memory")


def pytest_itemcollected(item):
    item.add_marker(SLOW_DEVICE)
