"""The kernels compile for each GPU, through the real launchers, and the machine code is what we meant."""

import re
from itertools import product

import pytest
import torch
import triton
from torch.torch_version import TorchVersion

from tests.support.fresh import worker
from tools.survey_tiles import survey
from tools.triton_compile import SHARED_MEMORY, compile_all, count_kernels
from vitops.cli.tune.tiles import spelled
from vitops.kernels.choice import tiles

TRITON = TorchVersion(triton.__version__)
KERNELS = ["short_kernel", "long_kernel", "short_kernel", "grad_q_kernel", "grad_kv_kernel", "rotary_kernel"]


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """Calls a function in a process that has no TRITON_INTERPRET, and a cache of its own."""
    cache = str(tmp_path_factory.mktemp("triton"))
    with worker(TRITON_INTERPRET=None, TRITON_CACHE_DIR=cache, TRITON_DISABLE_LINE_INFO="1") as pool:
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()


def count(kernel, pattern):
    return sum(times for name, times in kernel.instructions.items() if re.match(pattern, name))


@pytest.mark.parametrize("head_size", [pytest.param(72, marks=pytest.mark.slow), 80])
def test_the_main_shapes_on_sm_90(compiler, head_size):
    kernels = compiler(compile_all, "sm_90", torch.bfloat16, head_size, disassemble=True)
    assert [kernel.kernel for kernel in kernels] == KERNELS
    for kernel in kernels:
        assert kernel.spilled == 0, kernel.kernel
        assert kernel.fits("sm_90"), kernel.kernel
        assert "registers" in kernel.advice
        assert "serialized" not in kernel.advice, kernel.kernel
        assert count(kernel, r"LDG(STS)?\..*128"), f"{kernel.kernel} has no 16-byte load"
        assert not count(kernel, r"(LDG|STG).*[US]16"), f"{kernel.kernel} moves single elements"
    for kernel in kernels[:-1]:
        assert count(kernel, r"HGMMA\.64x16x16"), f"{kernel.kernel} does not split the head"
        assert not count(kernel, "HMMA"), f"{kernel.kernel} uses the older tensor-core instructions"
    _, long, fused, grad_q, grad_kv, _ = kernels
    # Before triton 3.8, `grad_q` must give up its second stage, or be serialised.
    for kernel in (long, grad_kv, *[grad_q] * (TRITON >= "3.8")):
        assert count(kernel, r"LDGSTS\..*128"), f"{kernel.kernel} does not prefetch in its loop"
    # Programs that share a multiprocessor hide each other's softmax and loads.
    row = tiles.TABLE["sm_90", 16, 80]
    for kernel, tile in ((long, row.long), (fused, row.short)):
        assert 2 * 32 * tile.warps * kernel.registers <= 2**16
        assert 2 * kernel.shared_memory <= 226 * 1024
    # A multiprocessor has four schedulers, and its tensor cores do 4,096 operations a cycle.
    if TRITON >= "3.6":
        assert len(long.inner_loop) * row.long.warps / 4 < 4 * row.long.rows * row.long.visited * 80 / 4096
    assert any("HGMMA" in each for each in long.inner_loop)


@pytest.mark.parametrize("head_size", [80, pytest.param(128, marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_89"])
def test_two_long_programs_share_a_multiprocessor(compiler, architecture, head_size):
    [kernel] = compiler(compile_all, architecture, torch.bfloat16, head_size, only="long_kernel")
    tile = tiles.TABLE[tiles.key(architecture, torch.bfloat16, head_size)].long
    assert 2 * 32 * tile.warps * kernel.registers <= 2**16
    assert 2 * kernel.shared_memory < SHARED_MEMORY[architecture]


CHANGES = {
    "global grid": {"grid": (64, 64)},
    "windows": {"grid": (14, 14)},
    "cap and ALiBi": {"softcap": 30.0, "alibi": True},
}


def changed_variants():
    for architecture, name, head_size in product(["sm_80", "sm_90", "gfx942"], CHANGES, [64, 80]):
        quick = (architecture, name, head_size) == ("sm_90", "global grid", 64)
        yield pytest.param(architecture, name, head_size, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("architecture", "name", "head_size"), list(changed_variants()))
def test_changed_scores_stay_in_registers(compiler, architecture, name, head_size):
    kernels = compiler(compile_all, architecture, torch.bfloat16, head_size, disassemble=True, **CHANGES[name])
    expected = ["long_kernel", "grad_q_kernel", "grad_kv_kernel"] if "grid" in CHANGES[name] else KERNELS[:-1]
    assert [kernel.kernel for kernel in kernels] == expected
    for kernel in kernels:
        assert kernel.fits(architecture), kernel.kernel
        assert "serialized" not in kernel.advice, kernel.kernel
        assert not count(kernel, "ATOM|RED\\b|REDG|.*_atomic"), kernel.kernel
        if TRITON >= "3.8":
            assert kernel.spilled <= 160, kernel.kernel
            assert sum("LDL" in each or "STL" in each for each in kernel.inner_loop) <= len(kernel.inner_loop) / 100
        if kernel.kernel != "short_kernel":  # A bias that crossed shared memory whole would take 16 stores or more.
            # Before triton 3.8, `grad_q` has one stage on sm_90, and so stores its tiles of k and v itself.
            has_one_stage = TRITON < "3.8" and (architecture, kernel.kernel) == ("sm_90", "grad_q_kernel")
            of_tiles = head_size // 8 * has_one_stage
            assert sum(bool(re.search(r"\bSTS", each)) for each in kernel.inner_loop) - of_tiles < 8, kernel.kernel


def test_new_token_and_segment_counts_compile_nothing(compiler):
    sizes = [(256, 64), (1, 1), (17, 16), (64, 3), (1001, 250)]
    assert compiler(count_kernels, "sm_90", torch.bfloat16, 72, sizes) == len(KERNELS)


@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_float32_uses_tensor_cores_only_if_torch_allows(compiler, setting):
    options = {"only": "long_kernel", "disassemble": True, "float32_precision": setting}
    [kernel] = compiler(compile_all, "sm_90", torch.float32, 32, **options)
    assert bool(count(kernel, r"HG?MMA.*TF32")) == bool(count(kernel, "HG?MMA")) == (setting == "tf32")
    assert setting == "tf32" or count(kernel, "FFMA") > 256


@pytest.mark.parametrize(
    ("architecture", "matrix_instruction"),
    [
        pytest.param("sm_80", "HMMA", marks=pytest.mark.slow),
        pytest.param("sm_100", "UTCHMMA", marks=pytest.mark.slow),
        ("gfx942", "v_mfma"),
        pytest.param("sm_86", "HMMA", marks=pytest.mark.slow),
        pytest.param("gfx1100", "v_wmma", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_and_fits(compiler, architecture, matrix_instruction):
    kernels = compiler(compile_all, architecture, torch.bfloat16, 80, disassemble=True)
    assert [kernel.kernel for kernel in kernels] == KERNELS
    assert [kernel.kernel for kernel in kernels if not kernel.fits(architecture)] == []
    assert [kernel.kernel for kernel in kernels if not count(kernel, matrix_instruction)] == ["rotary_kernel"]


@pytest.mark.parametrize(
    ("architecture", "relative"), [("sm_89", "sm_86"), ("gfx90a", "gfx942"), ("gfx1201", "gfx1100")]
)
def test_an_architecture_without_rows_takes_a_relatives(architecture, relative):
    assert tiles.key(architecture, torch.float16, 81) == (relative, 16, 128)


def test_a_survey_of_a_gpu_that_is_not_here(compiler):
    table = compiler(survey, "long", "sm_90", torch.bfloat16, 80, tries=1)
    tile, _, spilled, _, fits = (next(column.cells) for column in table.columns)
    assert (tile, spilled, fits) == (spelled(tiles.TABLE["sm_90", 16, 80].long), "0", "True")


def table_rows():
    # The pairs that pad a head of that size the most: each half of the rotated part is padded, then the rest.
    widest = {80: 17, 128: 17, 256: 25}
    for architecture, bits, head_size in tiles.TABLE:
        for target in [architecture, *["sm_89", "sm_120"] * (architecture == "sm_86")]:
            has_tf32 = bits == 32 and architecture != "gfx1100"
            for precision in ["ieee", *["tf32"] * has_tf32]:
                yield target, torch.float16 if bits == 16 else torch.float32, precision, head_size, widest[head_size]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype", "precision", "head_size", "pairs"), list(table_rows()), ids=str)
def test_every_row_of_the_table_fits_at_its_widest(compiler, architecture, dtype, precision, head_size, pairs):
    kernels = compiler(compile_all, architecture, dtype, head_size, pairs, float32_precision=precision)
    assert [kernel.kernel for kernel in kernels] == KERNELS
    assert [kernel.kernel for kernel in kernels if not kernel.fits(architecture)] == []


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype", "precision", "head_size", "pairs"), list(table_rows()), ids=str)
def test_every_row_of_the_table_fits_a_grid(compiler, architecture, dtype, precision, head_size, pairs):
    kernels = compiler(compile_all, architecture, dtype, head_size, float32_precision=precision, grid=(64, 64))
    assert [kernel.kernel for kernel in kernels] == ["long_kernel", "grad_q_kernel", "grad_kv_kernel"]
    assert [kernel.kernel for kernel in kernels if not kernel.fits(architecture)] == []
