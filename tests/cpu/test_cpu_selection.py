"""Which calls the backend takes, and on which instruction set."""

from pathlib import Path

import pytest
import torch

import vitops
from vitops._internals import torch as internals
from vitops.kernels.choice import registry
from vitops.kernels.cpu import library, products


def explain(queries, keys=None, dtype=torch.bfloat16, **options):
    q_offsets, k_offsets = (torch.tensor([0, *lengths]).cumsum(0) for lengths in (queries, keys or queries))
    q, k = (torch.ones(int(offsets[-1]), 2, 8, dtype=dtype) for offsets in (q_offsets, k_offsets))
    return vitops.explain(vitops.varlen_attention, q, k, k, q_offsets, k_offsets if keys else None, **options)


def stage(monkeypatch, private, value):
    monkeypatch.setitem(vars(private), "_found", value)


@pytest.fixture
def processor(loaded, monkeypatch):
    def pretend(widest="avx2", amx=()):
        monkeypatch.setattr(loaded, "widest_isa", library.ISAS.index(widest))
        monkeypatch.setattr(loaded, "amx_dtypes", set(amx))

    pretend()
    return pretend


@pytest.mark.parametrize("each", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_it_is_the_default(each, processor):
    assert explain([1000, 64], dtype=each).backend == "cpu"


def test_declines(processor):
    assert "got torch.float64" in explain([4], dtype=torch.float64).reasons["cpu"]
    wide = torch.ones(1).expand(1, 1, 2**24 + 1)
    assert (
        "head sizes" in vitops.explain(vitops.varlen_attention, wide, wide, wide, torch.tensor([0, 1])).reasons["cpu"]
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch cannot use AMX")
def test_long_segments_go_to_amx(processor, monkeypatch):
    processor("avx512_bf16", amx=[torch.bfloat16])
    stage(monkeypatch, internals.may_use_amx, lambda: False)
    assert explain([1000]).backend == "cpu"
    stage(monkeypatch, internals.may_use_amx, lambda: True)
    padded = explain([1000, *[0] * 250])
    assert padded.backend == "sdpa"
    assert "AMX" in padded.reasons["cpu"]
    assert explain([64] * 100).backend == "cpu"
    assert explain([1000], dtype=torch.float32).backend == "cpu"
    assert explain([1000], window=(16, 16)).backend == "cpu"
    assert explain([1000], scale=-1.0).backend == "cpu"
    with vitops.use_backend("cpu"):
        assert explain([1000]).backend == "cpu"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the rule is about oneDNN")
@pytest.mark.parametrize(
    ("fastest", "has_kernel", "amx", "slower"),
    [
        ("avx2", False, "absent", True),
        ("avx512", True, "absent", True),
        ("avx512", True, "forbidden", True),
        ("avx512", True, "allowed", False),
        ("avx512_bf16", True, "absent", False),
        ("portable", True, "absent", False),
    ],
)
def test_where_bfloat16_products_are_slower_than_float32(fastest, has_kernel, amx, slower, loaded, monkeypatch):
    monkeypatch.setattr(loaded, "fastest_isa", library.ISAS.index(fastest))
    monkeypatch.setattr(loaded, "amx_dtypes", set() if amx == "absent" else {torch.bfloat16})
    stage(monkeypatch, internals.may_use_amx, lambda: amx == "allowed")
    stage(monkeypatch, internals.has_bfloat16_products, lambda: has_kernel)
    assert (torch.bfloat16 in products.dtypes_slower_than_float32.__wrapped__()) == slower


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the rule is about oneDNN")
@pytest.mark.parametrize("name", ["missing.so", "damaged.so"])
def test_without_the_library_onednn_is_trusted(name, monkeypatch, tmp_path):
    (tmp_path / "damaged.so").write_text("not a library")
    monkeypatch.setattr(library, "load", lambda: library.Library(tmp_path / name))
    monkeypatch.setattr(registry, "_unavailable", {})
    stage(monkeypatch, internals.has_bfloat16_products, lambda: True)
    assert torch.bfloat16 not in products.dtypes_slower_than_float32()


def test_long_float32_segments_leave_the_portable_build(processor):
    processor("portable")
    assert explain([1000], dtype=torch.float32).backend == "sdpa"
    assert explain([64] * 100, dtype=torch.float32).backend == "cpu"


def test_few_queries_on_many_keys(processor):
    assert explain([1, 1], [900, 700], dtype=torch.float32).backend == "sdpa"
    assert explain([1] * 50, [20] * 50, dtype=torch.float32).backend == "cpu"
    assert explain([64, 1], [900, 700], dtype=torch.float32).backend == "cpu"
    assert explain([0, 5], [900, 0], dtype=torch.float32).backend == "cpu"


def test_under_deterministic_algorithms_other_segments_cannot_tip_the_choice(processor):
    torch.manual_seed(0)
    q, k = torch.randn(41, 2, 8), torch.randn(9040, 2, 8)

    def first_segment(count):
        offsets = (torch.tensor(each[: count + 1]) for each in ([0, 40, 41], [0, 40, 9040]))
        return vitops.varlen_attention(q, k, k, *offsets)[:40]

    assert not torch.equal(first_segment(1), first_segment(2))
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(first_segment(1), first_segment(2))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_struct_of_another_size(monkeypatch):
    monkeypatch.setattr(library.structs, "ALL", library.structs.ALL[::-1])
    with pytest.raises(library.UnavailableError, match="structs"):
        library.Library(library.PATH)


def test_the_default_instruction_set_is_the_widest_except_on_recent_intel_cores(loaded, monkeypatch):
    """Whether or not a virtual machine hides their AMX."""
    monkeypatch.delenv("VITOPS_CPU_ISA", raising=False)
    cpuinfo = Path("/proc/cpuinfo").read_text()
    is_recent_intel = "GenuineIntel" in cpuinfo and "avx512_bf16" in cpuinfo and "model\t\t: 85\n" not in cpuinfo
    expected = "avx512" if is_recent_intel else library.ISAS[loaded.widest_isa]
    assert library.ISAS[library.Library(library.PATH).isa] == expected


@pytest.mark.parametrize("name", library.ISAS)
def test_the_cap(name, loaded, monkeypatch):
    monkeypatch.setenv("VITOPS_CPU_ISA", name)
    capped = library.Library(library.PATH)
    monkeypatch.setattr(library, "load", lambda: capped)
    expected = library.ISAS[min(library.ISAS.index(name), loaded.widest_isa)]
    assert registry.find("cpu").describe().split()[:3] == ["instruction", "set", expected]


def test_an_unknown_cap(monkeypatch):
    monkeypatch.setenv("VITOPS_CPU_ISA", "sse9")
    with pytest.raises(library.UnavailableError, match=r"VITOPS_CPU_ISA must be one of portable, .*got 'sse9'"):
        library.Library(library.PATH)


def test_a_stale_library(monkeypatch):
    monkeypatch.setattr(library, "ABI_VERSION", library.ABI_VERSION + 1)
    monkeypatch.setattr(library, "load", lambda: library.Library(library.PATH))
    assert "is stale" in registry.find("cpu").unavailable()
