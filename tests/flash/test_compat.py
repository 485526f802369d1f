"""`vitops.compat` against flash-attn's own signatures and Python code, and against float64."""

import inspect
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.flash import libraries
from tests.support.fresh import output_of
from tests.support.packs import DEVICE
from vitops import compat
from vitops.testing import _oracle as oracle

ATTENTION = [name for name in compat.__all__ if name.startswith("flash_attn") and name.endswith("func")]


@pytest.fixture
def rotary_layer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.ops.triton.rotary", mock.Mock())
    return libraries.layer("2/flash_attn/layers/rotary.py")


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def test_signatures(rotary_layer):
    interface = libraries.layer("2/flash_attn/flash_attn_interface.py")
    assert len(ATTENTION) == 6
    for name in (*ATTENTION, "flash_attn_with_kvcache"):
        assert parameters(getattr(compat, name)) == parameters(getattr(interface, name))
    assert parameters(compat.apply_rotary_emb) == parameters(rotary_layer.apply_rotary_emb)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def calls():
    """Each function with its tensors; then q, k and v packed, and their lengths."""
    qkv, q, kv = noise(2, 7, 3, 4, 8), noise(2, 7, 4, 8), noise(2, 5, 2, 2, 8)
    same, apart = (
        (*qkv.flatten(0, 1).unbind(1), (7, 7), (7, 7)),
        (q.flatten(0, 1), *kv.flatten(0, 1).unbind(1), (7, 7), (5, 5)),
    )
    both = offsets(0, 7, 14), offsets(0, 5, 10), 7, 5
    return {
        "flash_attn_func": ((q, *kv.unbind(2)), apart),
        "flash_attn_kvpacked_func": ((q, kv), apart),
        "flash_attn_qkvpacked_func": ((qkv,), same),
        "flash_attn_varlen_func": ((*apart[:3], *both), apart),
        "flash_attn_varlen_kvpacked_func": ((apart[0], kv.flatten(0, 1), *both), apart),
        "flash_attn_varlen_qkvpacked_func": ((qkv.flatten(0, 1), both[0], 7), same),
    }


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, compiled):
    function, (given, (q, k, v, *lengths)) = getattr(compat, name), calls()[name]
    if compiled:
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    out, lse, _ = function(*given, 0.0, 0.4, True, (2, -1), return_attn_probs=True)
    exact, exact_lse = oracle.attention(q.double(), k.double(), v.double(), *lengths, 0.4, True, (2, -1))
    assert lse.shape == ((4, 14) if "varlen" in name else (2, 4, 7))
    torch.testing.assert_close(out.reshape(exact.shape), exact.float())
    exact_lse = exact_lse.float().nan_to_num(neginf=torch.inf)
    torch.testing.assert_close(lse if "varlen" in name else lse.transpose(0, 1).flatten(1), exact_lse)
    plain = oracle.attention(q.double(), k.double(), v.double(), *lengths, None, False, None)[0]
    torch.testing.assert_close(function(*given).reshape(plain.shape), plain.float())


@pytest.mark.parametrize(
    ("slopes", "compiled"), [((4,), False), ((2, 4), False), pytest.param((2, 4), True, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ATTENTION)
def test_soft_cap_and_alibi(name, slopes, compiled):
    function, (given, (q, k, v, *lengths)) = getattr(compat, name), calls()[name]
    if compiled:
        torch._dynamo.reset()
        function = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    slopes = noise(*slopes).abs().requires_grad_()  # flash-attn takes such slopes, and gives them no gradient.
    out = function(*given, 0.0, 0.4, True, (-1, -1), 1.5, slopes)
    exact = oracle.attention(q.double(), k.double(), v.double(), *lengths, 0.4, True, softcap=1.5, slopes=slopes)[0]
    torch.testing.assert_close(out.reshape(exact.shape), exact.float())
    assert not out.requires_grad


def test_a_cap_that_is_not_positive_is_none():
    given = calls()["flash_attn_func"][0]
    for softcap in (-1.0, None):
        assert torch.equal(compat.flash_attn_func(*given, softcap=softcap), compat.flash_attn_func(*given))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1, "softcap": 30.0}, NotImplementedError, "softcap=30.0 needs dropout_p=0, got 0.1"),
        ({"dropout_p": 0.1, "return_attn_probs": True}, NotImplementedError, "return_attn_probs=True needs"),
        ({"dropout_p": 1.0}, ValueError, "less than 1, got 1.0"),
        ({"dropout_p": -0.1}, ValueError, "at least 0"),
        ({"alibi_slopes": noise(3, 4)}, ValueError, r"\[4\] or \[2, 4\], got \[3, 4\]"),
        ({"dropout_p": 0.1, "alibi_slopes": noise(1)}, ValueError, r"\[4\] or \[2, 4\], got \[1\]"),
    ],
)
@pytest.mark.parametrize("name", ATTENTION)
def test_no_option_is_ignored(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(compat, name)(*calls()[name][0], **options)


def test_a_block_table_is_refused():
    with pytest.raises(NotImplementedError, match="vitops has no block_table"):
        compat.flash_attn_varlen_func(*calls()["flash_attn_varlen_func"][0], block_table=offsets(0))


@pytest.mark.skipif(DEVICE != "cpu", reason="an assertion spoils a GPU for the process")
@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize(
    ("call", "bad"),
    [
        (lambda x, cuts: compat.flash_attn_varlen_func(x[0], x[0], x[0], cuts, cuts, 8, 8, 0.1), [(1, 8), (0, 9)]),
        (lambda x, cuts: compat.apply_rotary_emb(x[0], *x[:, :, 0, :4], cu_seqlens=cuts), [(0, -1), (0, 9)]),
        (
            lambda x, ends: compat.flash_attn_with_kvcache(
                x, x, x, cache_seqlens=ends, cache_leftpad=offsets(0, 3), return_softmax_lse=True
            ),
            [(9, 5)],
        ),
        (
            lambda x, ends: compat.flash_attn_with_kvcache(
                x * 1, x, x * 1, x[:, :1] * 1, x[:, :1] * 1, cache_seqlens=ends
            ),
            [(-1, 3)],
        ),
    ],
    ids=["dropout", "rotary", "a cache with lse", "a write to a cache"],
)
def test_bad_offsets_raise_in_a_graph_too(call, bad):
    for function in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        x = noise(2, 8, 1, 8).detach()
        function(x, offsets(0, 5))
        for values in bad:
            with pytest.raises((ValueError, RuntimeError), match=r"cu_seqlens|the cache's length"):
                function(x, offsets(*values))


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"qkv must be \[B, T, 3, H, D\], got shape \[2, 7, 2, 4, 8\]"):
        compat.flash_attn_qkvpacked_func(noise(2, 7, 2, 4, 8))
    with pytest.raises(ValueError, match=r"must be \[B, T, H, D\]"):
        compat.flash_attn_func(*noise(3, 7, 4, 8))
    with pytest.raises(ValueError, match="positions 3 to 9 are not within the 8 rows"):
        compat.apply_rotary_emb(noise(2, 7, 4, 8), *noise(2, 8, 4), seqlen_offsets=3)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("firsts", [0, 3, (4, 1)])
def test_rotary(rotary_layer, firsts, interleaved, compiled):
    function = (
        torch.compile(compat.apply_rotary_emb, fullgraph=True, backend="aot_eager")
        if compiled
        else compat.apply_rotary_emb
    )
    torch._dynamo.reset()
    x, (cos, sin) = noise(2, 7, 4, 10), noise(2, 12, 4)
    starts, given = ((firsts,) * 2, firsts) if isinstance(firsts, int) else (firsts, offsets(*firsts))
    rows = [
        rotary_layer.apply_rotary_emb_torch(row.double(), cos[at : at + 7], sin[at : at + 7], interleaved)
        for row, at in zip(x, starts, strict=True)
    ]
    torch.testing.assert_close(function(x, cos, sin, interleaved, False, given), torch.stack(rows).float())
    packed = torch.cat([x[0, :3], x[1]])
    assert function(packed, cos, sin, interleaved, True, given, offsets(0, 3, 10), 7) is packed
    torch.testing.assert_close(packed, torch.cat([rows[0][:3], rows[1]]).float())


MASK, LENGTHS = [[1, 1, 0, 0], [0, 1, 1, 1]], [[1, 0, 2, 0], [4, 0, 0, 0]]
PADDING_CALLS = {
    "index_first_axis": lambda f, x: f(x, offsets(1, 0).long()),
    "index_first_axis_residual": lambda f, x: f(x, offsets(1, 1).long()),
    "index_put_first_axis": lambda f, x: f(x, offsets(3, 0).long(), 5),
    "pad_input": lambda f, x: f(x, offsets(3, 0).long(), 2, 3),
    "unpad_input": lambda f, x: f(hidden_states=x, attention_mask=torch.tensor(MASK, device=DEVICE)),
    "unpad_input_for_concatenated_sequences": lambda f, x: f(x, torch.tensor(LENGTHS, device=DEVICE)),
    "rearrange": lambda f, x: f(x, "b s d -> (b s) d"),
    "repeat": lambda f, x: f(x, "b s d -> b s 2 d"),
}


@pytest.mark.parametrize("name", PADDING_CALLS)
def test_padding_helpers(name):
    theirs, results = getattr(libraries.layer("2/flash_attn/bert_padding.py"), name), []
    with only_for_now():
        compat.install()
        ours = getattr(sys.modules["flash_attn.bert_padding"], name)
    if inspect.isfunction(theirs):
        assert parameters(ours) == parameters(theirs)
    for function in (ours, theirs):
        x = noise(2, 4, 3).requires_grad_()
        outputs = PADDING_CALLS[name](function, x)
        floats = [each for each in tree_leaves(outputs) if getattr(each, "requires_grad", False)]
        results.append((outputs, torch.autograd.grad(sum(each.sin().sum() for each in floats), x)))
    torch.testing.assert_close(*results)


REMOTE_MODEL = """
import torch
from flash_attn import flash_attn_varlen_func
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary
from transformers import PreTrainedConfig, PreTrainedModel


class Config(PreTrainedConfig):
    model_type = "remote"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.post_init()

    def forward(self, x, mask):
        q, places, offsets, longest, _ = unpad_input(x, mask)
        q = apply_rotary_emb(q, torch.ones(9, 4), torch.zeros(9, 4), cu_seqlens=offsets, max_seqlen=longest)
        return pad_input(flash_attn_varlen_func(q, q, q, offsets, offsets, longest, longest), places, *mask.shape)
"""
LOAD_IT = """
import sys
import torch, transformers, vitops
from transformers import utils
from vitops.kernels.flash import versions

vitops.compat.install()
vitops.compat.install()
config = transformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=True)
model = transformers.AutoModel.from_config(config, trust_remote_code=True)
x, mask = torch.randn(1, 5, 2, 8), torch.tensor([[1, 1, 1, 0, 0]])
expected = torch.nn.functional.scaled_dot_product_attention(*[x[:, :3].transpose(1, 2)] * 3).transpose(1, 2)
torch.testing.assert_close(model(x, mask)[:, :3], expected)

utils.import_utils.is_torch_cuda_available = lambda: True
assert not utils.is_flash_attn_2_available() and not utils.is_flash_attn_4_available()
assert not utils.is_flash_attn_greater_or_equal("2.1.0")
assert versions.load(versions.VERSION_2) == "is not installed"
assert transformers.Qwen2_5_VLModel
"""


def test_remote_code_runs_unedited(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "remote.py").write_text(REMOTE_MODEL)
    (tmp_path / "config.json").write_text(
        '{"model_type": "remote", "auto_map": {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}}'
    )
    output_of(LOAD_IT, tmp_path)


@pytest.mark.parametrize(
    ("source", "stands_in"), [("flash_attn_func = 1", False), ("raise OSError('undefined symbol')", True)]
)
def test_a_real_package_is_left_alone_if_it_loads(source, stands_in, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        compat.install()
        assert (sys.modules["flash_attn"].flash_attn_func is compat.flash_attn_func) == stands_in


@contextmanager
def only_for_now():
    """Forget flash-attn's new modules alone. Those that Dynamo imports meanwhile cannot be imported twice."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in set(sys.modules) - before:
            if name.partition(".")[0] == "flash_attn":
                del sys.modules[name]


@pytest.mark.parametrize("has_version_4", [False, True])
def test_the_stand_in_says_whose_it_is(has_version_4, tmp_path, monkeypatch):
    if has_version_4:
        (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path)
    hooks = list(sys.meta_path), list(sys.path_hooks)
    with only_for_now():
        compat.install()
        if sys.modules["flash_attn"].flash_attn_func is not compat.flash_attn_func:
            pytest.skip("the real package is installed")
        names = [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]
        assert len(names) == 8
        for name in names:
            assert "vitops.compat" in repr(sys.modules[name])
            with pytest.raises(AttributeError, match=rf"'{name}' has no attribute 'absent'.*vitops\.compat"):
                _ = sys.modules[name].absent
            with pytest.raises(ImportError, match=r"cannot import name 'absent'.*vitops\.compat"):
                exec(f"from {name} import absent")
            exec(f"from {name} import *")
        if has_version_4:
            exec("import flash_attn.cute")

        def model(q):
            import flash_attn

            return flash_attn.flash_attn_interface.flash_attn_func(q, q, q)

        torch.compile(model, fullgraph=True, backend="eager")(noise(1, 3, 2, 8))
    assert (sys.meta_path, sys.path_hooks) == hooks


def test_a_tensor_as_the_scale_and_any_negative_window():
    q, k, v = torch.randn(3, 2, 9, 2, 8, dtype=torch.float64)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.25)
    found = compat.flash_attn_func(q, k, v, softmax_scale=torch.tensor(0.25), window_size=(-2, -7))
    torch.testing.assert_close(found, expected.transpose(1, 2))
