"""A patched module reads, copies, forks and exports as a stock one does."""

import copy
import inspect
import pickle
from types import MethodType

import pytest
import torch
from torch import nn

import vitops
from tests.support import encoders
from tests.support.fresh import output_of
from tests.support.towers import assert_near, make_inputs, make_tower, run, stock_and_copy
from vitops.integrations.loading import quietly


def test_forward_reads_as_a_bound_method(our_calls):
    stock, tower = stock_and_copy()
    vitops.patch(tower)
    for ours, theirs in zip(tower.modules(), stock.modules(), strict=True):
        assert ours.forward.__self__ is ours
        assert (ours.forward.__name__, ours.forward.__code__) == (theirs.forward.__name__, theirs.forward.__code__)
        assert inspect.signature(ours.forward.__func__) == inspect.signature(theirs.forward.__func__)
        assert inspect.getsource(ours.forward) == inspect.getsource(theirs.forward)
        ours.forward = MethodType(ours.forward.__func__, ours)  # as a trainer does to add autocast
    our_calls.clear()
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))
    assert len(our_calls) == 2


class Halved(encoders.Block):
    def forward(self, x):
        return super().forward(x) / 2


TAKEOVERS = [
    lambda new, old: vars(new).update(vars(old)),
    lambda new, old: setattr(new, "__dict__", vars(old).copy()),
    lambda new, old: setattr(new, "__dict__", {**vars(old)}),
    lambda new, old: vars(new).update(zip(vars(old), vars(old).values(), strict=True)),
    lambda new, old: [setattr(new, *each) for each in vars(old).items()],
]


@pytest.mark.parametrize("take_over", TAKEOVERS)
def test_a_subclass_that_takes_a_module_over_runs_its_own_code(take_over):
    stock, x = nn.Sequential(encoders.Block()), torch.randn(2, 9, 32)
    take_over(new := Halved(), vitops.patch(copy.deepcopy(stock))[0])
    assert_near(new(x), stock(x) / 2)


@pytest.mark.parametrize("shadow", [{"mlp": nn.Identity()}, {"bias": torch.ones(96)}])
@pytest.mark.parametrize("is_early", [True, False])
@torch.no_grad()
def test_an_attribute_that_hides_a_part_of_one_compiled_block(shadow, is_early):
    stock, inputs = encoders.make_encoder("handwritten").cpu(), {k: x.cpu() for k, x in encoders.texts(2, 4).items()}
    model = vitops.compile(copy.deepcopy(stock), backend="eager")
    if not is_early:
        model(**inputs)
    for each in (stock, model):
        vars(each.blocks[1] if "mlp" in shadow else each.blocks[1].qkv).update(shadow)
    assert_near(model(**inputs), stock(**inputs))


@pytest.mark.parametrize("make", [make_tower, lambda: encoders.make_encoder("bert")])
@pytest.mark.parametrize("compile", [False, True])
def test_a_model_that_was_served_unasked_is_pickled_as_stock(make, compile):
    quietly.serve(model := make(), "", compile=compile, int8=False)
    twin = copy.deepcopy(model)
    assert "attention patched" in vitops.describe(twin)
    for each in (model, twin):
        assert b"vitops" not in pickle.dumps(each)
    assert_near(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict(), 0)
    assert "attention patched" in vitops.describe(pickle.loads(pickle.dumps(vitops.patch(model))))


@torch.no_grad()
def test_a_model_that_was_served_unasked_exports_as_stock():
    stock, tower = stock_and_copy("idefics3")
    quietly.serve(tower, "", compile=False, int8=False)
    pixels = make_inputs(stock)[0]
    program = torch.export.export(tower, (pixels,), {"return_dict": False})
    assert "vitops" not in str([node.target for node in program.graph.nodes])
    assert_near(program.module()(pixels, return_dict=False)[0], stock(pixels)[0])


@torch.no_grad()
def test_torchs_own_onnx_export(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    stock, tower = (each.cpu() for each in stock_and_copy("idefics3"))
    pixels = make_inputs(stock)[0]
    torch.onnx.export(vitops.patch(tower), (pixels,), tmp_path / "tower.onnx", input_names=["pixels"], verbose=False)
    (found,) = runtime.InferenceSession(tmp_path / "tower.onnx").run(None, {"pixels": pixels.numpy()})
    assert_near(torch.from_numpy(found), stock(pixels)[0], 1e-4)


FORKS = """
import multiprocessing, os, torch, vitops
from tests.support.towers import make_inputs, make_tower
from tests.support.sam import make_sam

torch.set_num_threads(1)
tower, sam = make_tower("idefics3", intermediate_size=4096).cpu(), make_sam("sam").cpu()
pixels, mask = make_inputs(tower, [(1, 16, 16)])
torch.set_num_threads(2)
threads = os.listdir("/proc/self/task")
vitops.patch(sam), vitops.split(vitops.patch(tower), max_patches=999)
vitops.quantize(tower, samples=[{"pixel_values": pixels}])
assert set(os.listdir("/proc/self/task")) <= set(threads)  # One that is still ending may hold a lock.
worker = multiprocessing.get_context("fork").Process(target=lambda: tower(pixels, mask))
worker.start()
worker.join(20)
print(worker.exitcode)
worker.kill()
"""


def test_a_worker_that_is_forked_after_our_calls_ends():
    pytest.importorskip("transformers")
    assert output_of(FORKS).split()[-1] == "0"
