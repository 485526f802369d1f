"""Working memory. A limit on memory holds for a whole process, so these run in one of their own."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SCRIPT = """
import json, re, resource, torch, vitops
from pathlib import Path

def status_bytes(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def working_bytes(function):
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmRSS")
    outputs = function()
    return outputs, status_bytes("VmHWM") - before - sum(x.nbytes for x in outputs)

def passes(tokens):
    # The window keeps it quick, and changes the size of no buffer.
    q, k, v = torch.ones(tokens, 3, 4, 80, dtype=torch.bfloat16).unbind(1)
    arguments = q, k, v, torch.tensor([0, tokens]), None, None, None, False, (8, 8)
    (out, lse), forward = working_bytes(lambda: torch.ops.vitops.varlen_attention(*arguments))
    _, backward = working_bytes(lambda: torch.ops.vitops.varlen_attention_backward(out, None, out, lse, *arguments))
    return {"forward": forward, "backward": backward, "inputs in float32": 3 * 4 * q.numel()}

def error_under_a_limit(x):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + (100 << 20), limits[1]))
    try:
        vitops.varlen_attention(x, x, x, torch.tensor([0, len(x)]))
    except Exception as error:
        return repr(error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)

report = {}
with vitops.use_backend("cpu"):
    for threads in (1, 4):
        torch.set_num_threads(threads)
        passes(600)
        # On a busy machine a short call may end before every thread has joined in, so its peak is that of many calls.
        short = [passes(4_000) for _ in range(20)]
        peaks = {name: max(each[name] for each in short) for name in short[0]}
        report[threads] = {4_000: peaks, 40_000: passes(40_000)}
        report[threads]["error"] = error_under_a_limit(torch.ones(1).expand(1, 2, 1 << 22))
        report[threads]["afterwards"] = vitops.varlen_attention(*torch.ones(3, 2, 1, 1), torch.tensor([0, 2])).tolist()
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def report(request):
    # With a fixed threshold, the allocator gives every large block back and none is reused unseen.
    command = ["env", "MALLOC_MMAP_THRESHOLD_=65536", sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, cwd=request.config.rootpath))


def test_memory(report):
    """One test, so that parallel workers do not each start the process."""
    for threads, results in report.items():
        small, large = results["4000"], results["40000"]
        for direction in ("forward", "backward"):
            assert small[direction] <= small["inputs in float32"], (threads, direction)
            assert large[direction] <= 10 * max(small[direction], 2**20), (threads, direction)
        assert results["error"] == "MemoryError('the cpu backend could not allocate its working memory')"
        assert results["afterwards"] == [[[1.0]], [[1.0]]]
