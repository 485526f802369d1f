"""Any family, edits, keywords and order of `patch`, `compile` and `unpatch`, against stock."""

import copy
import functools

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

import vitops
from tests.support.calls import assert_same_outcome, precomputed
from tests.support.drawn import for_all
from tests.support.edits import edits_for
from tests.support.towers import FAMILY_NAMES, GRID_NAMES, assert_near, gradients, make_inputs, make_tower

VERBS = {
    "patch": vitops.patch,
    "attention only": functools.partial(vitops.patch, attention_only=True),
    "compile": functools.partial(vitops.compile, backend="eager"),
    "unpatch": vitops.unpatch,
}
KEYWORDS = {
    "output_hidden_states": True,
    "output_attentions": True,
    "is_causal": True,
    "use_cache": True,
    "gate": 0.25,
    "max_seqlen": 10_000,
}
grids = st.lists(st.tuples(st.integers(1, 2), st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3)


@functools.cache
def installed(name, implementation):
    try:
        return make_tower(name, attn_implementation=implementation)
    except pytest.skip.Exception:
        return None


@pytest.mark.filterwarnings("ignore:vitops")
def test_any_history_gives_stocks_outcome():
    pytest.importorskip("transformers")

    @for_all(st.data())
    def check(data):
        torch._dynamo.reset()
        name = data.draw(st.sampled_from(FAMILY_NAMES) | st.sampled_from(["qwen2_5_vl", "idefics3"]))
        plain = installed(name, data.draw(st.sampled_from(["sdpa", "eager"])))
        assume(plain is not None)
        stock, tower = copy.deepcopy(plain), copy.deepcopy(plain)
        edits = {edit.__name__: edit for edit in edits_for(plain)}

        def compare():
            inputs = make_inputs(plain, data.draw(grids))
            known = KEYWORDS | (precomputed(plain, inputs) if name in GRID_NAMES else {})
            options = {key: known[key] for key in data.draw(st.sets(st.sampled_from(list(known)), max_size=3))}
            learns = data.draw(st.booleans())
            with torch.set_grad_enabled(learns):
                if assert_same_outcome(tower.train(learns), stock.train(learns), inputs, **options) and learns:
                    assert_near(gradients(tower, inputs, **options), gradients(stock, inputs, **options), 1e-4)

        steps = st.lists(st.sampled_from([*VERBS, "call"]) | st.sampled_from(list(edits)), max_size=3)
        for step in [*data.draw(steps), data.draw(st.sampled_from(["patch", "compile"])), *data.draw(steps), "call"]:
            if step in VERBS:
                VERBS[step](tower)
            elif step in edits:
                edits[step](stock), edits[step](tower)
            else:
                compare()
