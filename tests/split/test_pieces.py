"""`split(max_patches=N)`, and the cutting that a patched tower does by itself, against the stock tower."""

import copy
import pickle
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import vitops
from tests.support.packs import DEVICE
from tests.support.towers import (
    BY_NAME,
    FAMILY_NAMES,
    assert_near,
    blocks_of,
    every_family,
    gradients,
    make_inputs,
    make_tower,
    one_warning,
    run,
    stock_and_copy,
)
from vitops.integrations import overrides
from vitops.integrations.transformers.implementations import attention_functions
from vitops.integrations.transformers.split import splitter

QUICK = ["qwen2_5_vl", "qwen3_vl", "idefics3", "minimax_m3_vl", "kimi_k25", "minicpmv4_6", "hunyuan_vl", "gemma4"]
GRID = [(1, 3, 2), (4, 2, 3), (1, 6, 6), (1, 2, 2), (1, 1, 2)]  # As patches: 24, four times 24, 144, 16 and 8.


@pytest.fixture
def pieces(monkeypatch):
    """It gets the count of patches in each piece."""
    log, outputs = [], splitter.Splitter._outputs

    def logged(self, call, parts, piece):
        log.append(parts.patches_in(piece))
        return outputs(self, call, parts, piece)

    monkeypatch.setattr(splitter.Splitter, "_outputs", logged)
    return log


@pytest.mark.parametrize("name", every_family(FAMILY_NAMES, QUICK))
def test_every_output_and_gradient_is_stocks(name, pieces):
    stock, tower = stock_and_copy(name)
    assert vitops.split(tower, max_patches=50) is tower
    inputs = make_inputs(stock, GRID)
    with torch.no_grad():
        assert_near(*(run(each, inputs, output_hidden_states=True) for each in (tower, stock)))
    assert len(pieces) > 1
    assert_near(gradients(tower, inputs), gradients(stock, inputs))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen2_5_vl", [48, 48, 24, 144, 24]),
        ("minimax_m3_vl", [24, 96, 144, 24]),  # Its attention spans a clip.
        ("kimi_k25", [24, 96, 144, 24]),  # It pools a clip's frames.
    ],
)
def test_where_it_cuts(name, expected, pieces):
    tower = vitops.split(make_tower(name), max_patches=50)
    run(tower, make_inputs(tower, GRID))
    assert pieces == expected


def test_the_gradient_of_the_pixels_and_a_tuple_of_outputs():
    stock, tower = stock_and_copy("qwen3_vl")
    vitops.split(tower, max_patches=50)
    pixels, grid = make_inputs(stock, GRID)
    results = []
    for each in (tower, stock):
        outputs = each(pixels.requires_grad_(), grid, output_hidden_states=True, return_dict=False)
        results.append((outputs, torch.autograd.grad(outputs[1].square().sum(), pixels)))
    assert type(results[0][0]) is tuple
    assert_near(*results)


def test_no_piece_outlives_the_next(monkeypatch):
    tower, alive, outputs = vitops.split(make_tower(), max_patches=24), [], splitter.Splitter._outputs

    def watched(*args):
        assert not any(each() is not None for each in alive)
        form, tensors = outputs(*args)
        alive.extend(map(weakref.ref, tensors))
        return form, tensors

    monkeypatch.setattr(splitter.Splitter, "_outputs", watched)
    with torch.no_grad():
        run(tower, make_inputs(tower, [(5, 2, 3)]), output_hidden_states=True)
    assert len(alive) > 5


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("split_first", [False, True])
def test_with_compile_and_checkpointing(name, split_first, pieces):
    torch.compiler.reset()
    stock, tower = (each.train() for each in stock_and_copy(name))
    steps = [lambda: vitops.compile(tower, backend="aot_eager"), lambda: vitops.split(tower, max_patches=50)]
    for step in reversed(steps) if split_first else steps:
        step()
    tower.gradient_checkpointing_enable({"use_reentrant": False})
    gradients(tower, make_inputs(stock, [(1, 2, 3)]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(gradients(tower, make_inputs(stock, GRID)), gradients(stock, make_inputs(stock, GRID)))
    assert pieces


@torch.no_grad()
def test_with_quantize(pieces):
    whole = vitops.quantize(make_tower(hidden_size=64, intermediate_size=64))
    split = vitops.split(copy.deepcopy(whole), max_patches=50)
    found, expected = (run(each, make_inputs(whole, GRID)) for each in (split, whole))
    # A last bit may round one value to another integer, which moves its own image and no other.
    assert_near(found, expected, 0.02)
    assert (found.pooler_output - expected.pooler_output).abs().median() < 1e-6
    assert pieces


def test_a_whole_graph_and_an_exported_program_take_it_all_at_once(pieces):
    stock, tower = stock_and_copy()
    inputs = make_inputs(stock, GRID)
    compiled = torch.compile(vitops.split(tower, max_patches=50), fullgraph=True, backend="eager")
    with one_warning("a trace of a whole tower cannot be split"):
        assert_near(compiled(*inputs), run(stock, inputs))
    assert_near(vitops.export(tower).module()(*inputs), dict(run(stock, inputs)))
    assert not pieces


def test_copies_describe_and_unpatch(pieces):
    tower = vitops.split(make_tower(), max_patches=50)
    inputs = make_inputs(tower, GRID)
    for each in (copy.deepcopy(tower), pickle.loads(pickle.dumps(tower)), vitops.patch(tower)):
        assert "split: pieces of up to 50 patches, between images and frames" in vitops.describe(each)
        run(each, inputs)
    run(vitops.unpatch(tower), inputs)
    assert len(pieces) == 15


def test_keywords_that_describe_the_whole_input(pieces):
    stock, tower = stock_and_copy()
    inputs = make_inputs(stock, [(2, 2, 3), (1, 3, 2)])
    offsets = torch.tensor([0, 48, 72], dtype=torch.int32, device=DEVICE)
    with one_warning("it was given cu_seqlens"):
        assert_near(*(run(each, inputs, cu_seqlens=offsets) for each in (vitops.split(tower, max_patches=24), stock)))
    assert not pieces


def test_keywords_for_the_loss_are_no_obstacle(pieces):
    tower = vitops.split(make_tower(), max_patches=50)
    run(tower, make_inputs(tower, GRID), shift_labels=torch.zeros(7), num_items_in_batch=torch.tensor(7))
    assert len(pieces) == 5


def test_sizes_as_a_list_of_tensors(pieces):
    stock, tower = stock_and_copy("pixtral")
    pixels, sizes = make_inputs(stock, GRID)
    assert_near(*(each(pixels, list(sizes)) for each in (vitops.split(tower, max_patches=12), stock)))
    assert pieces


def test_an_input_that_does_not_show_where_to_cut(pieces):
    stock, tower = stock_and_copy("pixtral")
    pixels, _ = make_inputs(stock, GRID)
    with one_warning("image_sizes do not show where to cut"):
        assert_near(*(each(pixels) for each in (vitops.split(tower, max_patches=12), stock)))
    assert not pieces


def test_a_hook_is_told_that_it_sees_pieces():
    tower, seen = vitops.split(make_tower(), max_patches=50), []
    tower.register_forward_hook(lambda *args: None)
    run(tower, make_inputs(tower, GRID), output_hidden_states=True)
    tower.merger.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    with one_warning("the tower is split"):
        run(tower, make_inputs(tower, GRID))
    assert seen == [48, 48, 24, 144, 24]


def test_an_attention_function_of_the_users_gets_the_whole_input(pieces, monkeypatch):
    stock, tower = stock_and_copy("idefics3")
    vitops.split(tower, max_patches=12)
    functions = attention_functions()
    sdpa = functions["sdpa"]

    def across_tiles(module, q, k, v, *args, **kwargs):
        return sdpa(module, q, k, v - v.mean(0), *args, **kwargs)

    monkeypatch.setitem(functions, "sdpa", across_tiles)
    with pytest.warns(UserWarning, match="is not one of transformers' own"):
        assert_near(*(run(each, make_inputs(stock, GRID)) for each in (tower, stock)))
    assert not pieces


def test_padding_costs_a_rank_nothing():
    tower, layout = make_tower("gemma4"), BY_NAME["gemma4"].layout
    _, *others = make_inputs(tower, [(1, 3, 2), (1, 6, 6)])
    assert layout.real_patches(dict(zip(layout.names, others, strict=True))) == [54, 324]


def test_a_bad_grid_meets_the_usual_error():
    tower = vitops.split(make_tower(), max_patches=8)
    pixels, grid = make_inputs(tower, GRID)
    with pytest.raises(ValueError, match="288"):
        tower(pixels, grid[:-1])
    assert len(tower(pixels[:0], grid[:0]).pooler_output) == 0


def with_a_batch_norm():
    tower = make_tower()
    blocks_of(tower)[1].norm2 = nn.BatchNorm1d(48, track_running_stats=False).to(DEVICE)
    return tower


def sharded_by_deepspeed():
    tower = make_tower()
    next(tower.parameters()).ds_id = 0
    return tower


def with_a_dynamic_int8_layer():
    tower = make_tower()
    tower.merger.ln_q = type("Linear", (nn.Linear,), {"__module__": "torch.ao.nn.quantized.dynamic"})(2, 2)
    return tower


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (make_tower, {}, TypeError, "needs max_patches, a process group, or both"),
        (make_tower, {"max_patches": 0}, ValueError, "at least 1, got 0"),
        (make_tower, {"max_patches": 2048.0}, TypeError, "an integer, got 2048.0"),
        (make_tower, {"group": [0, 1]}, TypeError, "must be a ProcessGroup"),
        (sharded_by_deepspeed, {"max_patches": 8}, ValueError, "DeepSpeed has sharded"),
        (with_a_dynamic_int8_layer, {"max_patches": 8}, ValueError, "merger.ln_q, a Linear, may mix"),
        (lambda: nn.Linear(2, 2), {"max_patches": 8}, ValueError, "does not hold, a tower"),
        (
            lambda: nn.Sequential(make_tower(), with_a_batch_norm()),
            {"max_patches": 8},
            ValueError,
            "blocks.1.norm2, a Ba",
        ),
    ],
)
def test_a_refusal_changes_nothing(make, options, error, message):
    model = make()
    with pytest.raises(error, match=message):
        vitops.split(model, **options)
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_tower_whose_images_see_each_other_is_refused(monkeypatch):
    tower = make_tower()
    merger, forward = type(tower.merger), type(tower.merger).forward
    monkeypatch.setattr(merger, "forward", lambda module, x: forward(module, x - x.mean(0)))
    monkeypatch.setattr("vitops.integrations.transformers.split.obstacles.why_images_may_meet", lambda tower: None)
    with pytest.raises(ValueError, match="its images see each other"):
        vitops.split(tower, max_patches=8)


def test_a_module_that_mixes_images_and_comes_later(pieces):
    stock, tower = with_a_batch_norm(), vitops.split(make_tower(), max_patches=50)
    blocks_of(tower)[1].norm2 = blocks_of(stock)[1].norm2
    with one_warning("may mix the tokens of different images"):
        assert_near(*(run(each, make_inputs(stock, GRID)) for each in (tower, stock)))
    assert not pieces


OBSERVERS = {
    "a hook": lambda tower: tower.merger.register_forward_hook(lambda *args: None),
    "a module of the user's": lambda tower: setattr(
        tower.merger, "ln_q", type("Own", (nn.Identity,), {"forward": lambda self, x: x})()
    ),
    "training": nn.Module.train,
    "a subclass of weight": lambda tower: setattr(
        tower.merger.ln_q, "weight", type("Own", (nn.Parameter,), {})(tower.merger.ln_q.weight.data)
    ),
    "gradients": lambda tower: torch.set_grad_enabled(True),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU gains")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("serve", [vitops.patch, partial(vitops.compile, backend="eager")], ids=["patch", "compile"])
@torch.inference_mode()
def test_a_large_input_is_cut_unasked(name, serve, pieces, monkeypatch):
    monkeypatch.setattr(splitter, "PATCHES_ON_A_CPU", 48)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    stock, tower = stock_and_copy(name)
    inputs = make_inputs(stock, GRID)
    run(serve(tower), make_inputs(stock, [(2, 3, 4)]))
    assert not pieces
    assert_near(*(run(each, inputs, output_hidden_states=True) for each in (tower, stock)))
    assert len(pieces) > 4


@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
@torch.no_grad()
def test_but_not_where_something_could_tell(observe, pieces, monkeypatch):
    monkeypatch.setattr(splitter, "PATCHES_ON_A_CPU", 1)
    tower = vitops.compile(make_tower(), backend="eager")
    observe(tower)
    run(tower, make_inputs(tower, GRID))
    assert not pieces


@torch.no_grad()
def test_nor_under_a_dispatch_mode(pieces, monkeypatch):
    monkeypatch.setattr(splitter, "PATCHES_ON_A_CPU", 1)
    tower = vitops.compile(make_tower(), backend="eager")
    with one_warning("a dispatch mode"), FlopCounterMode(display=False):
        run(tower, make_inputs(tower, GRID))
    assert not pieces


@torch.no_grad()
def test_a_tower_whose_forward_is_wrapped_later(monkeypatch):
    monkeypatch.setattr(splitter, "PATCHES_ON_A_CPU", 1)
    stock, tower = stock_and_copy()
    patched = vitops.patch(tower).forward
    tower.forward = lambda *args, **kwargs: patched(*args, **kwargs)
    assert_near(*(run(each, make_inputs(stock, GRID)) for each in (tower, stock)))


def test_ranks_talk_on_the_towers_device(monkeypatch):
    """NCCL sends objects from the current device."""
    (_, tower), current = stock_and_copy(), []
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: current.append(index) or nullcontext())
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 1)
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *args: sys.exit(current[-1]))
    on_gpu_3 = SimpleNamespace(is_cpu=False, device=torch.device("cuda", 3), requires_grad=False)
    splitter, inputs = overrides.state_of(vitops.split(tower, max_patches=64)).splitter, make_inputs(tower)
    vars(splitter)["group"] = object()
    monkeypatch.setattr(tower, "parameters", lambda: iter([on_gpu_3]))
    with pytest.raises(SystemExit, match="3"):
        run(tower, inputs)
