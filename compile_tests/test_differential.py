"""Any encoder, edits, replaced functions, modes, keywords and order of our calls, against stock.

Unless an edit or a keyword is known to stand in the way, there must be no warning, and our op must run in each block.
"""

import copy
import functools
import warnings
from contextlib import nullcontext

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

import vitops
from tests.support import edits, encoders, handwritten, replacements
from tests.support.calls import assert_same_outcome, precomputed
from tests.support.drawn import EXAMPLES, for_all
from tests.support.towers import DEVICE, FAMILY_NAMES, GRID_NAMES, assert_near, gradients, make_inputs, make_tower

VERBS = {
    "patch": vitops.patch,
    "compile": functools.partial(vitops.compile, backend="eager"),
    "attention only": functools.partial(vitops.patch, attention_only=True),
    "unpatch": vitops.unpatch,
}
MODES = {"grad": torch.enable_grad, "no grad": torch.no_grad, "inference": torch.inference_mode}
KEYWORDS = {"output_hidden_states": True, "output_attentions": True, "is_causal": True, "use_cache": True}
TOWER_KEYWORDS = KEYWORDS | {"gate": 0.25, "max_seqlen": 10_000}
# These may cost a block its graph or our attention, and then a warning says so.
IN_THE_WAY = {"output_attentions", "is_causal", "gate_attention", "hook_inside_a_block", "wrap_a_blocks_forward"}
IN_THE_WAY |= {
    "hook_that_rebuilds_scores",
    "unequal_table_halves",
    "flip_the_pixels_in_a_subclass",
    "hook_inside_any_block",
    "a replacement",
    "Centres",
}
STYLES = {each.__name__: each for each in (*handwritten.STYLES, handwritten.Centres)}
# A block that is put in later is stock until the next call of ours.
UNSERVED = {"swap_in_a_stock_block", "unpatch"}
grids = st.lists(st.tuples(st.integers(1, 2), st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=3)


@functools.cache
def installed(name, implementation):
    try:
        if name in FAMILY_NAMES:
            return make_tower(name, attn_implementation=implementation)
        return handwritten.make_tower(STYLES[name]) if name in STYLES else encoders.make_encoder(name)
    except pytest.skip.Exception:
        return None


def compare_towers(data, name, tower, stock):
    inputs = make_inputs(stock, data.draw(grids))
    known = TOWER_KEYWORDS | (precomputed(stock, inputs) if name in GRID_NAMES else {})
    options = {key: known[key] for key in data.draw(st.sets(st.sampled_from(list(known)), max_size=2))}
    has_run = assert_same_outcome(tower, stock, inputs, **options)
    if has_run and torch.is_grad_enabled():
        assert_near(gradients(tower, inputs, **options), gradients(stock, inputs, **options), 1e-4)
    return set(options) | (set() if has_run else IN_THE_WAY)


def compare_encoders(data, name, model, stock):
    if name in STYLES:
        inputs = handwritten.inputs_for([8, *data.draw(st.lists(st.integers(1, 40), max_size=4))])
    else:
        inputs = encoders.inputs_for(name, data.draw(st.integers(1, 3)), data.draw(st.integers(2, 6)))
    options = {"output_hidden_states": True} if hasattr(stock, "config") and data.draw(st.booleans()) else {}
    run = encoders.features_and_gradients if torch.is_grad_enabled() else encoders.features
    assert_near(run(model, inputs, **options), run(stock, inputs, **options), 1e-4)
    return {name}


@pytest.mark.usefixtures("small_calls_reach_our_op")
@pytest.mark.parametrize("are_towers", [True, False], ids=["families", "other encoders"])
def test_any_history_gives_stocks_outcome(are_towers, our_calls):
    pytest.importorskip("transformers")
    towers = st.sampled_from(FAMILY_NAMES) | st.sampled_from(["qwen2_5_vl", "idefics3"])
    compare, verbs = (
        (compare_towers, list(VERBS)) if are_towers else (compare_encoders, ["patch", "compile", "unpatch"])
    )
    served_passes = []

    @for_all(st.data(), examples=EXAMPLES // 2)
    def check(data):
        torch._dynamo.reset()
        name = data.draw(towers if are_towers else st.sampled_from([*encoders.ENCODERS, *STYLES]))
        implementation = data.draw(st.sampled_from(["sdpa", "eager"])) if are_towers else "sdpa"
        assume((plain := installed(name, implementation)) is not None)
        stock, model, history = copy.deepcopy(plain), copy.deepcopy(plain), set()
        changes = {each.__name__: each for each in (edits.edits_for(plain) if are_towers else edits.OF_ANY_ENCODER)}
        steps = st.lists(st.sampled_from(verbs) | st.sampled_from(list(changes)), max_size=2)
        for batch in ([*data.draw(steps), data.draw(st.sampled_from(["patch", "compile"]))], data.draw(steps)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for step in batch:
                    VERBS[step](model) if step in VERBS else (changes[step](stock), changes[step](model))
                    history = (history - UNSERVED if step in ("patch", "compile") else history) | {step}
                our_calls.clear()
                known = replacements.for_tower(plain) if are_towers else replacements.OF_ANY_MODEL
                replace = data.draw(st.sampled_from([None] * 4 * len(known) + known))
                history |= {"a replacement"} if replace else set()
                with MODES[data.draw(st.sampled_from(list(MODES)))](), replace(plain) if replace else nullcontext():
                    causes = history | compare(data, name, model, stock)
            # Under eager attention, any code of the user's might look at the weights.
            may_see_weights = implementation == "eager" and causes - {*VERBS, "output_hidden_states", "use_cache"}
            keeps_its_loop = name in STYLES and "flip_a_layers_output" in causes
            keeps_its_loop |= name in STYLES and "compile" in causes and torch.__version__ < "2.10"
            if not causes & IN_THE_WAY and not may_see_weights and not keeps_its_loop and DEVICE == "cpu":
                assert not [str(each.message) for each in caught if str(each.message).startswith("vitops")]
                if not causes & UNSERVED:
                    assert len(our_calls) >= 2
                    served_passes.append(name)

    assert len(served_passes) >= EXAMPLES // 4 or DEVICE != "cpu"
