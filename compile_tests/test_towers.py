"""Patched towers under plain `torch.compile(fullgraph=True, dynamic=True)`."""

import pytest
import torch

import vitops
from tests.support.towers import (
    GRIDS,
    WHOLE_NAMES,
    assert_near,
    blocks_of,
    every_family,
    gradients,
    make_inputs,
    make_tower,
    run,
    stock_and_copy,
)


@pytest.fixture
def name(request):
    is_needed = request.param in ("idefics3", "smolvlm") and torch.__version__ < "2.10"  # as docs/compile.md advises
    # pytest's monkeypatch would delete the setting afterwards, and so break every later compilation.
    with torch._dynamo.config.patch({"capture_dynamic_output_shape_ops": True} if is_needed else {}):
        yield request.param


def compiled_pair(name="qwen2_5_vl", backend="inductor", **changes):
    stock, patched = stock_and_copy(name, **changes)
    return stock, torch.compile(vitops.patch(patched), fullgraph=True, dynamic=True, backend=backend)


def check_every_grid(stock, compiled, graphs, grids=GRIDS):
    with torch.no_grad():
        for grid in grids:
            inputs = make_inputs(stock, grid)
            assert_near(run(compiled, inputs), run(stock, inputs))
    assert 1 <= graphs() <= 4


def test_the_stock_tower_fails():
    tower = make_tower()
    with pytest.raises(RuntimeError, match=r"(?i)data.dependent|tolist"):
        run(torch.compile(tower, fullgraph=True, dynamic=True, backend="eager"), make_inputs(tower))


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=[]), indirect=True)
def test_inductor(name, graphs):
    check_every_grid(*compiled_pair(name), graphs)


def test_inductor_on_several_images(graphs):
    """The graphs for sizes of 0 and 1 hold the same ops, and the test of an unlucky order runs those."""
    check_every_grid(*compiled_pair(), graphs, [GRIDS[7], GRIDS[5], GRIDS[8]])
    assert graphs() == 1


@pytest.mark.parametrize("name", every_family(WHOLE_NAMES, quick=["qwen3_vl", "idefics3"]), indirect=True)
def test_traces(name, graphs):
    check_every_grid(*compiled_pair(name, "eager"), graphs)


@torch.no_grad()
def test_an_unlucky_order_then_other_backends_and_bad_grids(graphs):
    """These share a test, since each would need the same graphs."""
    stock, compiled = compiled_pair(backend="aot_eager")
    # Three rows of three, then as many patches as a patch has values, and a count past Inductor's chunk sizes.
    check_every_grid(stock, compiled, graphs, [GRIDS[2], [(1, 4, 6)], *GRIDS, [(1, 40, 30)]])

    count, inputs = graphs(), make_inputs(stock)
    for backend in ("reference", "sdpa", vitops.explain(run, compiled, inputs).backend):
        with vitops.use_backend(backend):
            assert_near(run(compiled, inputs), run(stock, inputs))
            assert vitops.explain(run, compiled, inputs).backend == backend
    assert graphs() == count

    assert run(compiled, make_inputs(stock, [])).pooler_output.shape == (0, 32)
    bad_grids = ([[1, 4, 4]], 20), ([[1, 0, 4]], 20), ([[1, 5, 4]], 20), ([[1, 3, 3]], 9)
    for grid, patches in () if torch.cuda.is_available() else bad_grids:  # On a GPU these fail an assertion there.
        with pytest.raises(ValueError, match="grid_thw"):
            compiled(inputs[0][:patches].clone(), torch.tensor(grid))


@pytest.mark.slow
def test_training():
    stock, compiled = compiled_pair()
    for grid in (GRIDS[5], GRIDS[8]):
        inputs = make_inputs(stock, grid)
        assert_near(gradients(compiled.train(), inputs), gradients(stock.train(), inputs))


def test_hidden_states_on_the_first_call():
    stock, compiled = compiled_pair(backend="eager")
    inputs = make_inputs(stock)
    with torch.no_grad():
        outputs = run(compiled, inputs, output_hidden_states=True)
        assert_near(outputs, run(stock, inputs, output_hidden_states=True))
    assert len(outputs.hidden_states) == 3


@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_blocks_that_the_user_compiles_serve_any_count_of_images(name):
    stock, tower = stock_and_copy(name)
    for block in blocks_of(vitops.patch(tower)):
        block.compile(fullgraph=True, dynamic=True, backend="eager")
    for count in (3, 4, 7):
        inputs = make_inputs(stock, [(1, 5, 3), *[(1, 2, 2)] * count])
        with torch.compiler.set_stance("default" if count == 3 else "fail_on_recompile"):
            assert_near(run(tower, inputs), run(stock, inputs))
