import gc
import os
import shutil
import tempfile

import pytest
import torch

pytest_plugins = ["tests.support.fixtures"]

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Stock towers embed patches by a convolution, which cuDNN would otherwise round to TF32.
torch.backends.cudnn.allow_tf32 = False


def pytest_configure(config):
    # Inductor's disk cache does not notice a changed fake or backward, so each run starts with none.
    if not hasattr(config, "workerinput"):
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="vitops-inductor-")
        os.environ["VITOPS_CACHE"] = f"{cache}/vitops"  # nor may a tuning file of this machine steer the tests
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    else:
        torch.set_num_threads(1)


def pytest_collection_finish():
    # Dynamo and the tests collect garbage often, and would each time walk all that has been imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_choice_outlasts_its_test():
    """Tests stage backends, chips and packages."""
    from vitops.kernels.choice import registry

    registry.forget_choices()
