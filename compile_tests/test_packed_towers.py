"""Packed towers with no row. Each test also fails on any warning of ours."""

import copy
import pickle
import random
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import vitops
from tests.support import handwritten
from tests.support.encoders import features, features_and_gradients
from tests.support.handwritten import LOOPING, PACKS, STYLES, WIDTH, Centres, Slices, inputs_for, make_tower
from tests.support.towers import DEVICE, assert_near, one_warning

pytestmark = [
    pytest.mark.usefixtures("small_calls_reach_our_op"),
    pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU some of these calls stay with SDPA"),
]
needs_slices_by_a_tensor = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch traces them from 2.10 on")


def compiled(tower, **options):
    return vitops.compile(tower, **{"backend": "eager"} | options)


def compiled_with_autograd(tower):
    return compiled(tower, backend="aot_eager")


def pair(kind, change):
    stock = make_tower(kind)
    return stock, change(copy.deepcopy(stock))


def assert_as_stock(tower, stock, packs=PACKS[:3]):
    run = features_and_gradients if torch.is_grad_enabled() else features
    for lengths in packs:
        assert_near(run(tower, inputs_for(lengths)), run(stock, inputs_for(lengths)), 1e-4)


@pytest.mark.parametrize("kind", STYLES)
def test_patch_makes_one_call_of_our_op_for_each_block(kind, our_calls):
    stock, tower = pair(kind, vitops.patch)
    assert_as_stock(tower, stock)
    our_calls.clear()
    features(tower, inputs_for(PACKS[2]))
    assert [len(each.cu_seqlens) for each in our_calls] == [5] * 3
    assert "but" not in vitops.describe(tower)


@needs_slices_by_a_tensor
@pytest.mark.parametrize("kind", STYLES)
@torch.no_grad()
def test_any_images_share_a_graph(kind, graphs):
    stock, tower = pair(kind, lambda tower: compiled(tower, fullgraph=True))
    assert_as_stock(tower, stock, PACKS)
    assert graphs() <= (2 if kind is handwritten.CallsFlash else 1)
    assert vitops.describe(tower).endswith("; compiled")


@needs_slices_by_a_tensor
@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=() if x is handwritten.SlicesTogether else pytest.mark.slow) for x in STYLES]
)
def test_training_under_inductor(kind, graphs):
    stock, tower = pair(kind, lambda tower: vitops.compile(tower, fullgraph=True))
    assert_as_stock(tower.train(), stock.train(), PACKS)
    assert graphs() <= 2


@pytest.mark.parametrize("kind", LOOPING)
@pytest.mark.parametrize("lowered", [torch.nn.Module.bfloat16, partial(vitops.quantize, decoders=True), None])
@torch.no_grad()
def test_the_proof_holds_in_low_precision(kind, lowered, our_calls):
    stock = (lowered or nn.Module.float)(make_tower(kind))
    tower, inputs = vitops.patch(copy.deepcopy(stock)), inputs_for(PACKS[2])
    inputs["x"] = inputs["x"].to(stock.blocks[0].norm.weight.dtype)
    with torch.autocast("cpu", enabled=lowered is None):
        assert_near(tower(**inputs), stock(**inputs), 0.05)
    assert len(our_calls) == 3


@pytest.mark.parametrize("kind", [handwritten.CallsFlash, handwritten.CallsOurOp])
def test_quantize_takes_blocks_that_call_a_kernel(kind):
    assert "int8: 9 of the blocks' 9 linear layers" in vitops.describe(vitops.quantize(make_tower(kind)))


class CountsPositions(Slices):
    def forward(self, x, cu_seqlens):
        places = torch.cat([torch.arange(end - start) for start, end in pairwise(cu_seqlens.tolist())])
        return super().forward(x + places[:, None].sin(), cu_seqlens)


class AlsoAttendsToAll(Slices):
    def attend(self, q, k, v, cu_seqlens):
        return super().attend(q, k, v, cu_seqlens) + F.scaled_dot_product_attention(q, k, v)


class CentresItsGradient(Slices):
    def forward(self, x, cu_seqlens):
        means = torch.cat([each.mean(0).expand_as(each) for each in x.split(cu_seqlens.diff().tolist())])
        return super().forward(x + means - means.detach(), cu_seqlens)


class KeepsItsLengths(Slices):
    def forward(self, x, cu_seqlens):
        self.lengths = cu_seqlens.diff().tolist()
        return super().forward(x, cu_seqlens)


class CheckpointsItsAttention(Slices):
    def attend(self, *given):
        return checkpoint(super().attend, *given, use_reentrant=False)


class DropsImages(Slices):
    def forward(self, x, cu_seqlens):
        kept = (torch.rand(len(cu_seqlens) - 1) < 1 - 1e-9).repeat_interleave(cu_seqlens.diff())
        return super().forward(x, cu_seqlens) * kept[:, None]


class HidesFarKeys(handwritten.Block):
    def attend(self, q, k, v, cu_seqlens):
        pieces = zip(*(x.split(cu_seqlens.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        near = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril(80)
        return torch.cat(
            [F.scaled_dot_product_attention(*x, near[: x[0].shape[1], : x[0].shape[1]]) for x in pieces], 1
        )


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Centres, "uses its offsets for more than attention"),
        (CountsPositions, "uses its offsets for more than attention"),
        (AlsoAttendsToAll, "uses its offsets for more than attention"),
        (DropsImages, "uses its offsets for more than attention"),
        (CentresItsGradient, "uses its offsets for more than attention"),
        (KeepsItsLengths, "writes to its arguments, its attributes or a global"),
        (CheckpointsItsAttention, "checkpoints its attention"),
    ],
)
def test_another_use_of_the_offsets_is_found_out(kind, cause, graphs):
    stock, tower = pair(kind, compiled)
    with one_warning(cause):
        assert_as_stock(tower, stock, [[40], *PACKS[:3]])  # With one image the two ways agree.
    assert graphs() == 0
    assert f"it cuts its tokens apart itself, because it {cause}" in vitops.describe(tower)
    assert getattr(tower.blocks[0], "lengths", PACKS[2]) == PACKS[2]
    with pytest.raises(RuntimeError, match=f"cannot be one graph, because it {cause}"):
        compiled(tower, fullgraph=True)(**inputs_for(PACKS[0]))


class CentresByANumber(Centres):
    def __init__(self):
        super().__init__()
        del self.gate
        self.gate = 0.0


class CentresLongImages(handwritten.TakesLengths):
    def forward(self, x, lengths, longest):
        x = torch.cat([each - each.mean(0) if len(each) > 90 else each for each in x.split(lengths)])
        return super().forward(x, lengths=lengths, longest=longest)


class ScalesLongImages(Slices):
    def attend(self, q, k, v, cu_seqlens):
        scales = (cu_seqlens.diff() / 90).clamp(min=1).repeat_interleave(cu_seqlens.diff())
        return super().attend(q * scales[:, None], k, v, cu_seqlens)


class TakesShortImages(handwritten.TakesLengths):
    def attend(self, q, k, v, lengths, longest):
        assert max(lengths) <= 100
        return super().attend(q, k, v, lengths, longest)


class MayAttendToAll(handwritten.TakesLengths):
    def __init__(self):
        super().__init__()
        self.is_global = False

    def attend(self, q, k, v, lengths, longest):
        return super().attend(q, k, v, [q.shape[1]] if self.is_global else lengths, longest)


def make_one_global(tower):
    tower.blocks[1].is_global = True


def open_the_gate(tower):
    gate = tower.blocks[1].gate
    tower.blocks[1].gate = nn.Parameter(gate + 0.5) if torch.is_tensor(gate) else 0.5


@needs_slices_by_a_tensor
@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("change", [vitops.patch, compiled])
@pytest.mark.parametrize(
    ("kind", "edit"),
    [(Centres, open_the_gate), (CentresByANumber, open_the_gate), (MayAttendToAll, make_one_global)]
    + [(kind, id) for kind in (CentresLongImages, HidesFarKeys, ScalesLongImages, TakesShortImages)],
)
@torch.no_grad()
def test_a_use_that_shows_only_later(kind, edit, change):
    stock = make_tower(kind)
    for block in stock.blocks if kind is Centres else ():
        block.gate.zero_()
    tower = change(copy.deepcopy(stock))
    assert_as_stock(tower, stock, PACKS[:1])
    edit(stock), edit(tower)
    assert_as_stock(tower, stock, [[50, 60], [100, 30], *PACKS[:1]])


class CentresVideos(Centres):
    def forward(self, x, cu_seqlens, is_video):
        return Slices.forward(self, x, cu_seqlens) + is_video * super().forward(x, cu_seqlens)


class HidesByIds(handwritten.Block):
    def attend(self, q, k, v, cu_seqlens, ids):
        segments = torch.searchsorted(cu_seqlens, torch.arange(len(ids)), right=True)
        return F.scaled_dot_product_attention(q, k, v, (segments[:, None] == segments) & (ids[:, None] == ids))


class SharesItsMask(handwritten.Block):
    def attend(self, q, k, v, cu_seqlens, notes):
        notes = notes if isinstance(notes, dict) else vars(notes)
        if "mask" not in notes:
            notes["mask"] = torch.block_diag(*(torch.ones(n, n) for n in cu_seqlens.diff().tolist())).bool()
        return F.scaled_dot_product_attention(q, k, v, notes["mask"])


@pytest.mark.filterwarnings("ignore:vitops")
@pytest.mark.parametrize("change", [vitops.patch, compiled])
@pytest.mark.parametrize(
    ("kind", "others"),
    [
        (CentresVideos, torch.tensor),
        (HidesByIds, lambda differ: 1 + differ * (torch.arange(69) % 2)),
        (SharesItsMask, lambda _: {}),
        (SharesItsMask, lambda _: SimpleNamespace()),
    ],
)
@torch.no_grad()
def test_a_use_through_another_argument(kind, others, change):
    towers = pair(kind, change)
    for flag in (False, True):
        outputs = []
        for tower in towers:
            x, given = inputs_for(PACKS[0])["x"], (*kind.arguments(PACKS[0])[0], others(flag))
            for block in tower.blocks:
                x = block(x, *given)
            outputs.append(x)
        assert_near(*outputs)


NOTES = {}


class SharesByAGlobal(SharesItsMask):
    def attend(self, q, k, v, cu_seqlens):
        return super().attend(q, k, v, cu_seqlens, NOTES)


class SharesByItsClass(handwritten.FillsBools):
    mask = None

    def attend(self, q, k, v, cu_seqlens):
        if SharesByItsClass.mask is None:
            SharesByItsClass.mask = torch.block_diag(*(torch.ones(n, n) for n in cu_seqlens.diff().tolist())).bool()
        return F.scaled_dot_product_attention(q, k, v, SharesByItsClass.mask)


@pytest.mark.parametrize("kind", [SharesByAGlobal, SharesByItsClass])
@torch.no_grad()
def test_a_mask_that_the_first_block_leaves_for_the_others(kind):
    outputs = []
    for tower in pair(kind, vitops.patch):
        NOTES.clear()
        SharesByItsClass.mask = None
        outputs.append(tower(**inputs_for(PACKS[0])))
    assert_near(*outputs)


@torch.no_grad()
def test_a_small_use_is_found_in_bfloat16_too():
    tower, inputs = vitops.patch(make_tower(CentresByANumber).bfloat16()), inputs_for(PACKS[0])
    tower.blocks[0].gate = 0.02
    tower(inputs["x"].bfloat16(), PACKS[0])
    assert "block 0: attention patched, but it cuts its tokens apart itself" in vitops.describe(tower)


class Drops(Slices):
    def __init__(self):
        super().__init__()
        self.register_buffer("unused", torch.zeros(3))

    def forward(self, x, cu_seqlens):
        random.uniform(0, 1)
        return F.dropout(super().forward(F.dropout(x, 0.1), cu_seqlens), self.rate)


@pytest.mark.parametrize("change", [vitops.patch, pytest.param(compiled, marks=needs_slices_by_a_tensor)])
def test_hooks_buffers_and_random_numbers_do_not_notice_the_proof(change, our_calls):
    results = []
    for tower in pair(Drops, change):
        seen = []
        for index, block in enumerate(tower.train().blocks):
            block.rate = 0.2 if index else 0.1
            block.register_forward_hook(lambda _, args, out, seen=seen: seen.append(args[1].tolist()))
        random.seed(0)
        found = features_and_gradients(tower, inputs_for(PACKS[0]))
        results.append((found, torch.rand(1), torch.tensor([random.random()]), torch.tensor(seen)))
        assert not any(each.any() for each in tower.buffers())
    assert_near(*results, 1e-4)
    assert len(our_calls) >= 3


@pytest.mark.parametrize("change", [vitops.patch, compiled])
@pytest.mark.filterwarnings("ignore:vitops")
def test_a_hook_inside_a_block_sees_the_real_offsets(change):
    class Inner(nn.Module):
        forward = Slices.attend

    class Outer(handwritten.Block):
        def __init__(self):
            super().__init__()
            self.attend = Inner()

    tower, seen = change(make_tower(Outer)), []
    tower(**inputs_for(PACKS[0]))
    tower.blocks[0].attend.register_forward_pre_hook(lambda _, args: seen.append(args[3].tolist()))
    tower(**inputs_for(PACKS[0]))
    assert seen == [[0, 24, 69]]
    assert "there are hooks inside it" in vitops.describe(tower)


@pytest.mark.parametrize("change", [vitops.patch, pytest.param(compiled_with_autograd, marks=needs_slices_by_a_tensor)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_each_block(change, reentrant):
    gradients = []
    for tower in pair(Drops, change):
        torch.manual_seed(0)
        x = inputs_for(PACKS[0])["x"]
        for index, block in enumerate(tower.train().blocks):
            block.rate = index / 10  # Each block then leaves the calls that the one before it proved.
            x = checkpoint(block, x, *block.arguments(PACKS[0])[0], use_reentrant=reentrant)
        x.sin().sum().backward()
        gradients.append(torch.cat([each.grad.flatten() for each in tower.parameters()]))
    assert_near(*gradients, 1e-4)


class FillsThreeDims(handwritten.FillsBools):
    """Under a mask with fewer dimensions than q, SDPA works its formula out step by step."""

    def attend(self, q, k, v, cuts):
        return super().attend(q[None], k[None], v[None], cuts)[0].mul_(2)


class IsGivenThreeDims(handwritten.IsGivenAMask):
    def attend(self, q, k, v, mask):
        return super().attend(q[None], k[None], v[None], mask)[0].mul_(2)


@pytest.mark.parametrize("kind", [FillsThreeDims, IsGivenThreeDims])
def test_second_derivatives_where_stock_has_them(kind, our_calls):
    found = []
    for tower in pair(kind, vitops.patch):
        inputs = inputs_for(PACKS[0])
        (slope,) = torch.autograd.grad(tower(**inputs).sin().sum(), inputs["x"], create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), inputs["x"]))
    assert_near(*found, 1e-4)
    assert our_calls


class TakesWindowsToo(Slices):
    @staticmethod
    def arguments(lengths):
        windows = [part for length in lengths for part in filter(None, (length // 2, length - length // 2))]
        return (*Slices.arguments(windows)[0], *Slices.arguments(lengths)[0]), {}

    def attend(self, q, k, v, windows, images):
        return super().attend(q, k, v, windows if self.is_windowed else images)


@pytest.mark.parametrize("change", [vitops.patch, pytest.param(compiled, marks=needs_slices_by_a_tensor)])
@torch.no_grad()
def test_blocks_that_pick_one_of_two_lists(change, our_calls):
    stock = make_tower(TakesWindowsToo)
    for index, block in enumerate(stock.blocks):
        block.is_windowed = index != 1
    assert_as_stock(change(copy.deepcopy(stock)), stock, PACKS[1:3])
    assert [len(each.cu_seqlens) for each in our_calls[-3:]] == [8, 5, 8]


@needs_slices_by_a_tensor
@torch.no_grad()
def test_tiny_inputs_and_copies(our_calls):
    stock, tower = pair(Slices, compiled)
    assert_as_stock(tower, stock, [[1], [1, 1], [2, 3], PACKS[0], [3], [1] * 9])
    for twin in (copy.deepcopy(tower), pickle.loads(pickle.dumps(tower))):
        our_calls.clear()
        assert_as_stock(twin, stock, PACKS[:1])
        assert len(our_calls) == 3


@needs_slices_by_a_tensor
@pytest.mark.parametrize("form", [lambda x: x[None], lambda x: x[:, None]])
@torch.no_grad()
def test_tokens_with_a_batch_of_one(form, graphs):
    stock, tower = pair(Slices, lambda tower: compiled(tower, fullgraph=True))
    for lengths in PACKS[:3]:
        x = form(torch.randn(sum(lengths), WIDTH))
        assert_near(tower(x, lengths), stock(x, lengths))
    assert graphs() == 1
