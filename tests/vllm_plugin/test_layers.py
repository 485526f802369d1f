"""The two layers in the real vLLM, called in each way that its models call them."""

from unittest.mock import Mock, patch

import pytest
import torch

from tools.vllm_tower import configured, plugin_on
from vitops.testing import _oracle as oracle
from vitops.testing._accuracy import assert_accurate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vllm_world")]

ATTENTION = "vllm.model_executor.layers.attention.mm_encoder_attention"
FORWARDS = ["forward", *(f"forward_{name}" for name in ("native", "cpu", "cuda", "hip", "xpu", "tpu", "oot"))]


def off_and_on(layer, *args, compilation=None, **kwargs):
    with configured(**compilation or {}):
        stock = layer(*args, **kwargs)
        with plugin_on():
            return stock, layer(*args, **kwargs)


def attention_layers(backend="TORCH_SDPA", kv_heads=4):
    """vLLM offers only SDPA on a CPU, so the choice of any other backend is staged."""
    from vllm.model_executor.layers.attention import MMEncoderAttention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    with (
        patch(f"{ATTENTION}.get_vit_attn_backend", return_value=AttentionBackendEnum[backend]),
        patch(f"{ATTENTION}.get_flash_attn_version"),
        patch(f"{ATTENTION}._get_flashinfer_workspace_buffer"),
    ):
        return off_and_on(MMEncoderAttention, 4, 24, scale=0.3, num_kv_heads=kv_heads)


def rotary_layers(**options):
    from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

    return off_and_on(ApplyRotaryEmb, **options)


def make_qkv(rows=1, tokens=20, keys=None, kv_heads=4, dtype=torch.float32):
    torch.manual_seed(0)
    q = torch.randn(rows, tokens, 2, 4, 24, dtype=dtype)[:, :, 0]
    return q, *torch.randn(rows, keys or tokens, 2, kv_heads, 24, dtype=dtype).unbind(2)


def make_tables(*shape):
    angles = torch.randn(shape) * 3
    return angles.cos(), angles.sin()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("flat", [False, True], ids=["heads", "flattened"])
@pytest.mark.parametrize("kv_heads", [4, 2, 1])
@pytest.mark.parametrize(
    ("rows", "keys", "offsets", "lengths", "k_lengths"),
    [
        pytest.param(1, 20, [0, 7, 7, 20], (7, 13), (7, 13), id="packed"),
        pytest.param(2, 20, [0, 7, 20], (7, 13) * 2, (7, 13) * 2, id="packed batch"),
        pytest.param(3, 20, None, (20,) * 3, (20,) * 3, id="batch"),
        pytest.param(3, 5, None, (20,) * 3, (5,) * 3, id="cross"),
    ],
)
def test_attention(rows, keys, offsets, lengths, k_lengths, kv_heads, flat, dtype, kernel_calls):
    qkv = make_qkv(rows, 20, keys, kv_heads, dtype)
    exact = oracle.attention(*(x.flatten(0, 1).double() for x in qkv), lengths, k_lengths, scale=0.3)[0]
    qkv = [x.flatten(2) if flat else x for x in qkv]
    packing = {"cu_seqlens": int32(offsets), "max_seqlen": torch.zeros([])} if offsets else {}
    stock, ours = (layer(*qkv, **packing) for layer in attention_layers(kv_heads=kv_heads))
    assert_accurate("out", ours, exact.view(stock.shape), stock)
    torch.testing.assert_close(ours, stock, atol=0.05, rtol=0)  # so vLLM means the same segments
    assert ours.is_contiguous()
    assert kernel_calls == {"attention": 1}


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [
        ("FLASH_ATTN", "_forward_fa"),
        ("ROCM_AITER_FA", "_forward_fa"),
        ("TRITON_ATTN", "_forward_triton"),
        ("FLASHINFER", "_forward_flashinfer"),
    ],
)
def test_fused_kernels_are_left_to_vllm(backend, kernel, kernel_calls):
    layer, offsets = attention_layers(backend)[1], int32([0, 7, 20])
    with patch.object(layer, kernel) as own:
        assert layer.forward_cuda(*make_qkv(), offsets, int32(13)) is own.return_value
    assert own.call_args.args[3] is offsets
    assert not kernel_calls


def test_off_the_cpu_rotary_and_dense_batches_are_left_to_vllm():
    q, k, v = (x.to("meta") for x in make_qkv())
    attention, rotary = attention_layers()[1], rotary_layers(enforce_enable=True)[1]
    assert attention.with_vitops(q, k, v) is None
    assert attention.with_vitops(q, k, v, int32([0, 20]).to("meta")) is not None
    assert rotary.with_vitops(q, *(table.to("meta") for table in make_tables(20, 12))) is None


def test_fp8_is_left_to_vllm(monkeypatch, kernel_calls):
    monkeypatch.setattr(f"{ATTENTION}.MMEncoderAttention._init_fp8_state", lambda self: setattr(self, "fp8_enabled", 1))
    layer = attention_layers("ROCM_AITER_FA")[1]
    with patch.object(layer, "_forward_aiter_fp8") as own:
        assert layer.forward_hip(*make_qkv(), int32([0, 20]), int32(20)) is own.return_value
    assert not kernel_calls


def test_batch_invariance_is_left_to_vllm_and_logged(monkeypatch, kernel_calls):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr("vitops.integrations.vllm.layers._logger", logger := Mock())
    stock, ours = (layer(*make_qkv()) for layer in attention_layers())
    assert torch.equal(ours, stock)
    assert not kernel_calls
    assert "VLLM_BATCH_INVARIANT" in logger.info_once.call_args.args[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("wide", [False, True], ids=["own dtype", "float32 compute"])
@pytest.mark.parametrize("neox", [False, True], ids=["neighbours", "halves"])
@pytest.mark.parametrize(("batch", "table_batch"), [((), ()), ((2,), ()), ((2,), (2,)), ((2, 3), ())])
def test_rotary(batch, table_batch, neox, wide, dtype, kernel_calls):
    torch.manual_seed(0)
    x = torch.randn(*batch, 9, 4, 32, dtype=dtype)[..., :24]  # a slice, as models with partial rotary pass
    tables = make_tables(*table_batch, 9, 12)
    layers = rotary_layers(enforce_enable=True, is_neox_style=neox, enable_fp32_compute=wide)
    stock, ours = (layer(x, *tables) for layer in layers)
    assert_accurate("out", ours, oracle.rotary(x.double(), *tables, interleaved=not neox), stock)
    torch.testing.assert_close(ours, stock, atol=0.05, rtol=0)
    assert kernel_calls == {"rotary": 1}


@pytest.mark.parametrize("forward", FORWARDS)
def test_narrow_tables_pass_the_other_channels_through(forward):
    x, tables = make_qkv()[0], make_tables(20, 5)
    stock, ours = rotary_layers(enforce_enable=True)
    expected = torch.cat([stock(x[..., :10], *tables), x[..., 10:]], dim=-1)
    torch.testing.assert_close(getattr(ours, forward)(x=x, cos=tables[0], sin=tables[1]), expected)


def test_a_table_of_another_length_is_left_to_vllm(kernel_calls):
    x, tables = make_qkv()[0], make_tables(1, 12)
    stock, ours = (layer(x, *tables) for layer in rotary_layers(enforce_enable=True))
    assert torch.equal(ours, stock)
    assert not kernel_calls


@pytest.mark.parametrize(
    ("custom_ops", "forced", "calls"),
    [
        (["none"], True, 1),
        (["none"], False, 0),
        (["all"], False, 1),
        (["none", "+apply_rotary_emb"], False, 1),
        (["all", "-apply_rotary_emb"], False, 0),
    ],
)
def test_rotary_follows_custom_ops(custom_ops, forced, calls, kernel_calls):
    x, tables = make_qkv()[0], make_tables(20, 12)
    layers = rotary_layers(enforce_enable=forced, compilation={"custom_ops": custom_ops})
    torch.testing.assert_close(*(layer(x, *tables) for layer in layers))
    assert kernel_calls["rotary"] == calls


@pytest.mark.parametrize("custom_ops", ["all", "none"])
def test_the_language_models_mrope(custom_ops, kernel_calls):
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    arguments = (24, 16, 64, 10000, True, torch.float32, [2, 3, 3])
    layers = off_and_on(MRotaryEmbedding, *arguments, compilation={"custom_ops": [custom_ops]})
    q, k, _ = (x[0].flatten(1) for x in make_qkv(kv_heads=2))
    positions = torch.randint(64, (3, 20))
    torch.testing.assert_close(*(layer.forward_native(positions, q, k) for layer in layers))
    assert kernel_calls["rotary"] == (2 if custom_ops == "all" else 0)


def test_another_plugins_layer_stays(monkeypatch):
    from vllm.model_executor.custom_op import op_registry_oot
    from vllm.model_executor.layers.attention import MMEncoderAttention

    theirs = type("Theirs", (MMEncoderAttention,), {})
    monkeypatch.setitem(op_registry_oot, "MMEncoderAttention", theirs)
    monkeypatch.setattr("vitops.integrations.vllm.layers._logger", logger := Mock())
    assert type(attention_layers()[1]) is theirs
    assert "Theirs" in logger.warning_once.call_args.args
    assert rotary_layers(enforce_enable=True)[1].uses_vitops


def test_a_later_plugin_is_refused_by_name():
    from vllm.model_executor.layers.attention import MMEncoderAttention

    with plugin_on(), pytest.raises(AssertionError, match="Duplicate op name: MMEncoderAttention"):
        MMEncoderAttention.register_oot(type("Theirs", (MMEncoderAttention,), {}))


def test_loading_twice(monkeypatch):
    monkeypatch.setattr("vitops.integrations.vllm.layers._logger", logger := Mock())
    with plugin_on():
        assert attention_layers()[1].uses_vitops
    logger.info_once.assert_called_with("vitops runs MMEncoderAttention, on its %s backend", "cpu")
    logger.warning_once.assert_not_called()


def test_off_by_default(monkeypatch):
    from vllm import envs, plugins
    from vllm.model_executor.custom_op import op_registry_oot

    monkeypatch.delenv("VITOPS_VLLM", raising=False)
    before = dict(op_registry_oot), envs.compile_factors()
    plugins.load_plugins_by_group("vllm.general_plugins")["vitops"]()
    assert (op_registry_oot, envs.compile_factors()) == before
