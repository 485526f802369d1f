"""An int8 layer's weight: a read gives the rounded values, and a write takes effect whole or raises."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn

import vitops
from tests.support.packs import DEVICE
from vitops.cli.bench.race import relative_error


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.fc = nn.Linear(40, 120), nn.Linear(40, 40)

    def forward(self, x):
        return x + self.fc(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


def new(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(), Block()).to(DEVICE).eval()


def on(model):
    return model(torch.arange(400.0, device=DEVICE).sin().view(2, 5, 40))


def through_data(weight):
    other = nn.Linear(40, 40, device=DEVICE)
    other.weight.data = weight.data
    return other.weight


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def mode(request):
    with request.param():
        yield


@pytest.mark.parametrize(
    "read",
    [
        "w * 1",
        "torch.tensor(w)",
        "through_data(w)",
        "w.T.contiguous().T",
        "torch.stack(list(w))",
        "w.flatten().view(40, 40)",
        "torch.tensor(w.tolist())",
        "torch.tensor(np.asarray(w.cpu()))",
        "F.linear(torch.eye(40, device=w.device), w).T",
        "torch.empty_like(w).copy_(w)",
        "w.double()",
        "pickle.loads(pickle.dumps(w[:]))",
        "copy.deepcopy(w.data)",
        "nn.Parameter(w)",
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_read_gives_the_rounded_values(mode, read):
    model = new()
    exact = model[0].fc.weight.cpu().clone()
    names = {"w": vitops.quantize(model)[0].fc.weight, "np": np, "copy": copy, "pickle": pickle}
    assert 1e-3 < relative_error(eval(read, globals() | names).cpu().float(), exact) < 0.01


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.copy_(values)",
        "layer.weight.data.copy_(values)",
        "layer.weight.data = values",
        "layer.state_dict()['weight'].copy_(values)",
        "layer.load_state_dict({'weight': values}, strict=False)",
        "layer.load_state_dict({'weight': values}, strict=False, assign=True)",
    ],
)
def test_a_whole_write_takes_effect(mode, write):
    model, expected = vitops.quantize(new()), new()
    values = expected[0].fc.weight.mul_(-2).detach()
    exec(write, {"layer": model[0].fc, "values": values})
    assert torch.equal(on(model), on(vitops.quantize(expected)))


@pytest.mark.parametrize(
    "write",
    [
        "w.mul_(2)",
        "w.data += 1",
        "w[0] = 1",
        "w.detach().T[0] = 1",
        "w.data[:3].copy_(w[3:6])",
        "w.view(-1).zero_()",
        "w.chunk(2)[1].fill_(1)",
        "nn.init.normal_(w)",
        "torch.add(w, 1, out=w)",
        "torch._foreach_lerp_(list(model.state_dict().values()), list(new(1).state_dict().values()), 0.5)",
        "w.cpu().numpy()[0] = 1",
    ],
)
def test_any_other_write_raises_and_changes_nothing(mode, write):
    model = vitops.quantize(new())
    before = on(model)
    with pytest.raises((RuntimeError, ValueError), match=r"int8 layer cannot be changed|read-only"):
        exec(write, globals() | {"model": model, "w": model[0].fc.weight})
    assert torch.equal(on(model), before)


def test_a_float_parameter_in_its_place_is_used_as_it_is():
    layer, stock = vitops.quantize(new())[0].fc, new(1)[0].fc
    layer.weight, layer.bias = stock.weight, stock.bias
    assert torch.equal(on(layer), on(stock))


def test_weights_that_are_set_aside_and_put_back_keep_their_bits():
    model = vitops.quantize(new())
    before, weight = on(model), model[0].fc.weight
    kept, weight.data = weight.data, torch.zeros(40, 40, device=DEVICE)
    assert not torch.equal(on(model), before)
    weight.data = kept
    weight.data = weight.data.clone()
    assert torch.equal(on(model.requires_grad_().double().float().share_memory()), before)
    assert weight is model[0].fc.weight
    assert weight.is_shared()
    assert not any(each.requires_grad for each in vitops.dequantize(model.requires_grad_(False)).parameters())


def test_code_that_wants_its_memory_is_told_why_there_is_none():
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = vitops.quantize(new()), nn.Linear(40, 40, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"call vitops\.dequantize first"):
        safetensors.save(model.state_dict())
    if torch.__version__ < "2.14":  # It has no way to guard the memory of a subclass.
        return
    other.weight.data = model[0].fc.weight
    with pytest.raises(RuntimeError, match=r"call vitops\.dequantize first"):
        on(other)


def by_torch_save(saved, model, folder, assign=False):
    torch.save(saved.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)


def by_assigning(saved, model, folder):
    by_torch_save(saved, model, folder, assign=True)


def by_dcp(saved, model, folder):
    dcp.save(saved.state_dict(), checkpoint_id=folder, no_dist=True)
    dcp.load(model.state_dict(), checkpoint_id=folder, no_dist=True)


def by_accelerate(saved, model, folder):
    torch.save(saved.state_dict(), folder / "state.bin")
    pytest.importorskip("accelerate").load_checkpoint_and_dispatch(model, str(folder / "state.bin"), {"": DEVICE})


@pytest.mark.parametrize("load", [by_torch_save, by_assigning, by_dcp, by_accelerate])
@pytest.mark.parametrize("is_saved_in_int8", [True, False])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_state_dict_gives_the_same_bits(load, is_saved_in_int8, tmp_path):
    saved, model = vitops.quantize(new()) if is_saved_in_int8 else new(), vitops.quantize(new(1))
    load(saved, model, tmp_path)
    assert torch.equal(on(model), on(vitops.quantize(saved)))


def test_a_state_dict_says_which_layers_are_int8(tmp_path):
    saved, model = vitops.quantize(new()), vitops.quantize(new(1))
    vitops.dequantize(saved[0].fc)
    vitops.dequantize(model[1].qkv)
    by_torch_save(saved, model, tmp_path)
    assert torch.equal(on(model), on(saved))
    by_assigning(saved, empty := new().to("meta"), tmp_path)
    assert torch.equal(on(vitops.quantize(empty)), on(saved))


@pytest.mark.parametrize(("index", "value", "message"), [(0, 2, "upgrade vitops"), (3, 400, "is damaged")])
def test_a_newer_or_damaged_pickle_raises(index, value, message):
    function, arguments = vitops.quantize(new())[0].fc.weight.__reduce_ex__(2)
    with pytest.raises(ValueError, match=message):
        function(*arguments[:index], value, *arguments[index + 1 :])
