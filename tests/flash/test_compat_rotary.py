"""The stand-in's rotary layer against flash-attn's own, with its PyTorch formula in the place of its kernel."""

import copy
import sys
from unittest import mock

import pytest
import torch

from tests.flash import libraries
from tests.flash.test_compat import noise, offsets, parameters
from tests.support.packs import DEVICE
from vitops.compat import _rotary_embedding
from vitops.compat._rotary import apply_rotary, apply_rotary_emb
from vitops.compat._rotary_embedding import RotaryEmbedding


@pytest.fixture
def theirs(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.ops.triton.rotary", mock.Mock())
    layer = libraries.layer("2/flash_attn/layers/rotary.py")

    def kernel(x, cos, sin, seqlen_offsets=0, interleaved=False, inplace=False, conjugate=False, **unused):
        rows = torch.arange(x.shape[1], device=DEVICE) + torch.as_tensor(seqlen_offsets, device=DEVICE).view(-1, 1)
        out = layer.apply_rotary_emb_torch(x.double(), cos[rows], -sin[rows] if conjugate else sin[rows], interleaved)
        return x.data.copy_(out) if inplace else out.to(x.dtype)

    monkeypatch.setattr(layer, "apply_rotary", kernel)
    return layer


def test_signatures(theirs):
    for name in ("apply_rotary_emb_qkv_", "apply_rotary_emb_kv_"):
        assert parameters(getattr(_rotary_embedding, name)) == parameters(getattr(theirs, name))
    for name in ("__init__", "forward", "_compute_inv_freq", "_update_cos_sin_cache"):
        assert parameters(getattr(RotaryEmbedding, name)) == parameters(getattr(theirs.RotaryEmbedding, name))
    signature = libraries.signatures("2/flash_attn/ops/triton/rotary.py", "apply_rotary")["apply_rotary"]
    assert parameters(apply_rotary) == [(x.name, x.kind, x.default) for x in signature.parameters.values()]
    assert vars(RotaryEmbedding(8)).keys() == vars(theirs.RotaryEmbedding(8)).keys()
    assert not RotaryEmbedding(8, scale_base=512).state_dict()


FORMS = {
    "qkv": ([(2, 7, 3, 2, 12)], {}),
    "grouped": ([(2, 7, 8, 12)], {"num_heads_q": 4}),
    "q and kv": ([(2, 7, 4, 12), (2, 7, 2, 2, 12)], {}),
}


def results(module, shapes, given_as, **options):
    """The outputs, what the inputs then hold, and the gradients."""
    leaves = [noise(*shape).requires_grad_(given_as != "constants") for shape in shapes]
    ways = {"products": lambda x: x * 1, "unbound": lambda x: torch.stack([x, x]).unbind()[1]}
    given = [ways.get(given_as, lambda x: x)(x) for x in leaves]
    outs = module(*given, **options)
    outs = [outs] if len(shapes) == 1 else list(outs)
    values = [x.detach().clone() for x in (*outs, *given)]
    upstream = [noise(*x.shape).flip(1) for x in outs]
    return values, [] if given_as == "constants" else torch.autograd.grad(outs, leaves, upstream)


@pytest.mark.parametrize("given_as", ["constants", "leaves", "products", "unbound"])
@pytest.mark.parametrize("settings", [{}, {"base": 100, "interleaved": True, "scale_base": 16}], ids=["plain", "XPos"])
@pytest.mark.parametrize("form", FORMS)
def test_the_module(theirs, form, settings, given_as):
    shapes, options = FORMS[form]
    modules = [kind(8, device=DEVICE, **settings) for kind in (RotaryEmbedding, theirs.RotaryEmbedding)]
    by_row = {"seqlen_offset": offsets(4, 1)}
    for place in ({}, {"seqlen_offset": 5}, {}, by_row, by_row | {"max_seqlen": 20}):
        torch.testing.assert_close(*(results(each, shapes, given_as, **options, **place) for each in modules))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_module_in_one_graph(form):
    torch._dynamo.reset()
    (shapes, options), module = FORMS[form], RotaryEmbedding(8, scale_base=16, device=DEVICE)
    compiled = torch.compile(copy.deepcopy(module), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(results(each, shapes, "products", **options) for each in (compiled, module)))


def test_half_precision_keeps_exact_frequencies(theirs):
    modules = [kind(8, device=DEVICE).bfloat16() for kind in (RotaryEmbedding, theirs.RotaryEmbedding)]
    torch.testing.assert_close(*(each(noise(1, 2, 3, 1, 8).bfloat16(), seqlen_offset=3000) for each in modules))


def test_training_after_inference_mode():
    module = RotaryEmbedding(8, device=DEVICE)
    with torch.inference_mode():
        module(noise(2, 7, 3, 2, 8))
    results(module, [(2, 7, 3, 2, 8)], "products")


def test_a_subclass_with_tables_of_its_own(theirs):
    def stretched(base):
        class Stretched(base):
            def _compute_inv_freq(self, device=None):
                return super()._compute_inv_freq(device) / 4

        return Stretched(8, device=DEVICE)

    torch.testing.assert_close(*(stretched(x)(noise(2, 7, 3, 2, 8)) for x in (RotaryEmbedding, theirs.RotaryEmbedding)))


def test_bad_input():
    module = RotaryEmbedding(8, device=DEVICE)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        module(noise(2, 7, 3, 2, 8), seqlen_offset=offsets(1, 2))
    for heads in (None, 3, 8):
        with pytest.raises(ValueError, match=rf"got shape \[2, 7, 8, 8\] and num_heads_q={heads}"):
            module(noise(2, 7, 8, 8), num_heads_q=heads)
    with pytest.raises(ValueError, match=r"kv must be \[B, T, 2, H, D\]"):
        module(noise(2, 7, 2, 8), noise(2, 7, 2, 8))


def test_apply_rotary_inside_an_autograd_function(theirs):
    """Unpadded encoders rotate a view of their packed qkv in place, and its gradient the other way."""
    cos, sin = noise(2, 9, 4)
    options = {"cu_seqlens": offsets(0, 3, 10), "max_seqlen": 7, "inplace": True}

    class Rotate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, qkv):
            apply_rotary(qkv[:, :2].view(10, -1, 8), cos, sin, **options)
            return qkv

        @staticmethod
        def backward(ctx, grad):
            grad = grad.clone()
            apply_rotary(grad[:, :2].view(10, -1, 8), cos, sin, conjugate=True, **options)
            return grad

    x, rows = noise(10, 48).requires_grad_(), [*range(3), *range(7)]
    q, k, v = x.view(10, 3, 2, 8).unbind(1)
    expected = torch.stack([*(theirs.apply_rotary_emb_torch(each, cos[rows], sin[rows]) for each in (q, k)), v], 1)
    outs = Rotate.apply((x * 1).view(10, 3, 2, 8)), expected
    torch.testing.assert_close(*([out, torch.autograd.grad(out.sin().sum(), x)] for out in outs))


def test_tables_that_learn_get_their_gradient_in_place():
    tables, grads = noise(2, 7, 4).requires_grad_(), []
    for inplace in (False, True):
        out = apply_rotary_emb(noise(2, 7, 2, 8).requires_grad_(), *tables, inplace=inplace)
        grads.append(torch.autograd.grad(out.sin().sum(), tables))
    torch.testing.assert_close(*grads)


COS, SIN = noise(2, 7, 4)
IN_PLACE = {
    "one tensor": ((2, 7, 2, 8), lambda x: apply_rotary_emb(x, COS, SIN, inplace=True)),
    "the kernel's function": ((2, 7, 2, 8), lambda x: apply_rotary(x, COS, SIN, inplace=True, conjugate=True)),
    "kv": ((2, 7, 2, 2, 8), lambda x: _rotary_embedding.apply_rotary_emb_kv_(x, COS, SIN)),
    "the module": ((2, 7, 3, 2, 8), RotaryEmbedding(8, device=DEVICE)),
}
CUTS = {
    "unbind": torch.unbind,
    "chunk": lambda x: x.flatten(0, 1).chunk(3),
    "split": lambda x: x.flatten(0, 1).split(2),
}


def attend_after(rotate, cut, uses_the_result, is_copied, leaf):
    packed = leaf * 1
    q, k, v = (x.clone() if is_copied else x for x in CUTS[cut](packed))
    earlier, rotated = q + 1, (rotate(q), rotate(k))
    q, k = rotated if uses_the_result else (q, k)
    from_the_base = q if is_copied else packed[0]
    return (q * k.flip(1) * v).sum() + earlier.sin().sum() + from_the_base.cos().sum()


@pytest.mark.parametrize("uses_the_result", [False, True])
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("form", IN_PLACE)
def test_in_place_on_views_that_autograd_may_not_write(form, cut, uses_the_result):
    shape, rotate = IN_PLACE[form]
    leaf = noise(3, *shape).requires_grad_()
    losses = [attend_after(rotate, cut, uses_the_result, is_copied, leaf) for is_copied in (False, True)]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, leaf)) for loss in losses))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="there Dynamo raises autograd's error, and has no break")
@pytest.mark.parametrize("uses_the_result", [False, True])
def test_in_place_on_such_a_view_leaves_a_graph(uses_the_result):
    (_, rotate), leaf = IN_PLACE["one tensor"], noise(3, 2, 7, 2, 8).requires_grad_()

    def gradient(function, is_copied=False):
        torch.compiler.reset()
        return torch.autograd.grad(function(rotate, "unbind", uses_the_result, is_copied, leaf), leaf)

    torch.testing.assert_close(gradient(torch.compile(attend_after, backend="aot_eager")), gradient(attend_after, True))
    with pytest.raises(Exception, match="pass inplace=False"):
        gradient(torch.compile(attend_after, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("form", IN_PLACE)
def test_views_of_a_leaf_have_their_gradient_by_the_result(form):
    (shape, rotate), grads = IN_PLACE[form], []
    for is_copied in (False, True):
        leaf = noise(3, *shape).requires_grad_()
        q, k, v = (x.clone() if is_copied else x for x in leaf.unbind())
        grads.append(torch.autograd.grad((rotate(q) * rotate(k).flip(1) * v).sum(), leaf))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("uses_the_result_too", [False, True])
@pytest.mark.parametrize("is_a_view", [False, True])
@pytest.mark.parametrize("form", IN_PLACE)
def test_a_gradient_that_misses_the_rotation_of_a_leaf_is_refused(form, is_a_view, uses_the_result_too):
    shape, rotate = IN_PLACE[form]
    x = noise(3, *shape).requires_grad_().unbind()[1] if is_a_view else noise(*shape).requires_grad_()
    rotated = rotate(x)
    with pytest.raises(RuntimeError, match="Use only the tensor that it returns"):
        (x + rotated if uses_the_result_too else x).sum().backward()


def test_a_rotation_that_is_not_used_is_no_error():
    (shape, rotate), leaf = IN_PLACE["one tensor"], noise(2, 2, 7, 2, 8).requires_grad_()
    q, v = (leaf * 1).unbind()
    rotate(q)
    v.sum().backward()
    rotate(leaf := noise(*shape).requires_grad_())  # as a benchmark warms up
    rotate(leaf).sum().backward()
    leaf.sum().backward()


def test_only_the_tables_learn():
    tables, grads = noise(2, 7, 4).requires_grad_(), []
    for inplace in (False, True):
        q = noise(3, 2, 7, 2, 8).unbind()[0]
        out = apply_rotary_emb(q, *tables, inplace=inplace)
        grads.append(torch.autograd.grad((q if inplace else out).sin().sum(), tables))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("is_a_leaf", [False, True])
def test_an_op_that_has_saved_what_is_overwritten_raises(is_a_leaf):
    leaf = noise(2, 7, 2, 8).requires_grad_()
    q = leaf if is_a_leaf else (leaf * 1).split(2)[0]
    loss = q.sin().sum() + apply_rotary_emb(q, COS, SIN, inplace=True).sum()
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()
