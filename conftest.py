import gc
import os
import shutil
import tempfile

import pytest
import torch

pytest_plugins = ["tests.support.fixtures"]

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Inductor takes the processor's word for its vector instructions, and does not build a probe for each set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# The tests compile hundreds of kernels, which wins back the time to precompile their header.
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "1")
# Tracing makes millions of small objects, and by default every 700 of them start a collection.
gc.set_threshold(50_000)
# Stock towers embed patches by a convolution, which cuDNN would otherwise round to TF32.
torch.backends.cudnn.allow_tf32 = False


def pytest_configure(config):
    # Inductor's disk cache does not notice a change in the ops that tests define, so each run starts with none.
    if not hasattr(config, "workerinput"):
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="vitops-inductor-")
        os.environ["VITOPS_CACHE"] = f"{cache}/vitops"  # nor may a tuning file of this machine steer the tests
        if gold := shutil.which("ld.gold"):  # It links each of Inductor's kernels to libtorch in half of ld's time.
            os.mkdir(f"{cache}/linker")  # Inductor may want any name of two letters for a folder.
            os.symlink(gold, f"{cache}/linker/ld")
            os.environ.setdefault("COMPILER_PATH", f"{cache}/linker")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    else:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # This is for the processes that tests start, since each core has a worker.


def pytest_collection_finish():
    # Dynamo and the tests collect garbage often, and would each time walk all that has been imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_choice_outlasts_its_test():
    """Tests stage backends, chips and packages."""
    from vitops.kernels.choice import registry

    registry.forget_choices()
