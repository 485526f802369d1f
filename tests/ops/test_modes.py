"""Autograd, autocast, function transforms and global settings."""

import pytest
import torch
from torch.autograd import forward_ad

import vitops
from tests.support.fresh import output_of
from tests.support.packs import DEVICE, pack, tables

OFFSETS = torch.tensor([0, 5, 7])  # one row of tail

CALLS = {
    "varlen_attention": lambda q, k, v, cos, sin: vitops.varlen_attention(q, k, v, OFFSETS, causal=True),
    "rotary_attention": lambda q, k, v, cos, sin: vitops.rotary_attention(q, k, v, cos, sin, OFFSETS),
    "lse alone": lambda q, k, v, cos, sin: vitops.rotary_attention(q, k, v, cos, sin, OFFSETS, return_lse=True)[1][
        :, :7
    ],
    "rotary": lambda q, k, v, cos, sin: vitops.rotary(q, cos, sin, interleaved=True),
    "rotary_qk": lambda q, k, v, cos, sin: torch.cat(vitops.rotary_qk(q, k, cos, sin)),
    "q of rotary_qk": lambda q, k, v, cos, sin: vitops.rotary_qk(q, k, cos, sin)[0],
    "k of rotary_qk": lambda q, k, v, cos, sin: vitops.rotary_qk(q, k, cos, sin)[1],
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def inputs(dtype=torch.float64):
    return [x.clone() for x in (*pack(dtype=dtype)[:3], *tables(dtype=dtype))]


def test_gradcheck(call):
    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in inputs()], fast_mode=True)


def test_second_derivatives_are_refused(call):
    q, k, *rest = inputs()
    q.requires_grad_(), k.requires_grad_()
    grads = torch.autograd.grad(call(q, k, *rest).square().sum(), [q, k], create_graph=True, materialize_grads=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        sum(grads).sum().backward()


def test_forward_mode_is_refused(call):
    values = tuple(inputs())
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(call, values, values)
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
        call(*[forward_ad.make_dual(x, x) for x in values])


def test_func_grad(call):
    def loss(*values):
        return call(*values).square().sum()

    leaves = [x.requires_grad_() for x in inputs()]
    expected = torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)
    torch.testing.assert_close(torch.func.grad(loss, argnums=(0, 1, 2, 3, 4))(*inputs()), expected)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.func.grad(lambda q, k, *rest: sum(torch.func.grad(loss, (0, 1))(q, k, *rest)).sum(), (0, 1))(*inputs())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(call):
    q, *rest = inputs()
    batched = torch.vmap(lambda each: call(each, *rest))(torch.stack([q, 2 * q]))
    torch.testing.assert_close(batched, torch.stack([call(q, *rest), call(2 * q, *rest)]))


def test_global_settings_change_nothing(call):
    values = inputs(torch.float32)
    expected = call(*values)
    with torch.inference_mode():
        assert torch.equal(call(*[x.clone() for x in values]), expected)
    with torch.device("meta"):
        assert torch.equal(call(*values), expected)
    torch.set_default_dtype(torch.float16)
    try:
        assert torch.equal(call(*values), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_autocast_casts_q_k_and_v_and_nothing_else(dtype, backend):
    def results(q, k, v):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = vitops.rotary_attention(*leaves, cos, sin, OFFSETS)
        return out, *(grad.to(dtype) for grad in torch.autograd.grad(out.float().square().sum(), leaves))

    q, k, v, cos, sin = inputs(torch.float32)
    with vitops.use_backend(backend):
        expected = results(q.to(dtype), k.to(dtype), v.to(dtype))
        with torch.autocast(DEVICE, dtype=dtype):
            torch.testing.assert_close(results(q, k, v.to(dtype)), expected, rtol=0, atol=0)
            assert vitops.varlen_attention(q, k, v, OFFSETS).dtype == dtype
            assert vitops.varlen_attention(q.double(), k.double(), v.double(), OFFSETS).dtype == torch.float64
            assert vitops.rotary(q, cos, sin).dtype == torch.float32


def test_rotary_keeps_no_input_for_backward():
    saved = []
    q, k, _, cos, sin = inputs()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        vitops.rotary_qk(q.requires_grad_(), k, cos, sin)
    assert saved == [cos.shape, sin.shape]


def test_import_needs_torch_and_einops_alone():
    script = """
import sys, torch, einops
before = {name.partition(".")[0] for name in sys.modules}
import vitops
new = {name.partition(".")[0] for name in sys.modules} - before - set(sys.stdlib_module_names)
assert vitops.testing.opcheck and vitops.testing.CASES
assert new == {"vitops"}, new
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
"""
    output_of(script)
