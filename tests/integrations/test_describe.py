import pytest
import torch

import vitops
from tests.support import edits, encoders
from tests.support.models import make_model
from tests.support.towers import DEVICE, make_inputs, make_tower, run

DECODER = "model.language_model.layers: a decoder of Qwen2_5_VLDecoderLayer"
HEADING = "model.visual: Qwen2_5_VisionTransformerPretrainedModel, of the family qwen2_5_vl"


def test_each_stage():
    model = make_model()
    assert vitops.describe(model).splitlines() == [HEADING, "  not patched", DECODER, "  not patched"]
    assert vitops.describe(vitops.patch(model)).splitlines() == [
        HEADING,
        "  blocks 0-1: attention patched; not compiled",
        DECODER,
        "  blocks 0-1: attention patched; not compiled",
    ]
    assert f"patched; compiles at its first call\n{DECODER}" in vitops.describe(vitops.compile(model, backend="eager"))
    run(model.model.visual, make_inputs(model.model.visual))
    assert f"blocks 0-1: attention patched; compiled\n{DECODER}" in vitops.describe(model)
    assert vitops.describe(vitops.unpatch(model)).endswith("not patched")
    assert "2 modules use the attention" in vitops.describe(vitops.patch(model.model.visual, attention_only=True))


def test_attention_that_is_served_by_name():
    model = make_model()
    vitops.register_attention()
    model.set_attn_implementation("vitops")
    by_name = 'attn_implementation="vitops": {} modules use the attention of vitops'.format
    assert vitops.describe(model).splitlines() == [HEADING, "  not patched", DECODER, "  not patched", by_name(4)]
    assert vitops.describe(model.model.language_model).endswith(by_name(2))
    assert vitops.describe(vitops.patch(model)).endswith(f"attention patched; not compiled\n{by_name(2)}")


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU these calls all stay with SDPA")
@pytest.mark.parametrize("verb", [vitops.patch, lambda model: vitops.compile(model, backend="eager")])
def test_a_call_that_did_not_reach_our_op(verb, small_calls_reach_our_op):
    model = verb(encoders.make_encoder("bert"))
    encoders.features(model.train(), encoders.inputs_for("bert"))
    assert "did not reach our op, because vitops has no attention dropout: set it to 0" in vitops.describe(model)
    encoders.features(model.eval(), encoders.inputs_for("bert"))
    assert "blocks 0-2: attention patched; " in vitops.describe(model)


def test_no_tower():
    assert vitops.describe(torch.nn.ReLU()) == "ReLU holds no block that attends"


@pytest.mark.filterwarnings("ignore:vitops")
def test_why_a_block_is_not_compiled():
    tower = make_tower(depth=5)
    edits.gate_attention(tower)
    vitops.compile(tower, backend="eager")
    tower.blocks[3].mlp.register_forward_hook(lambda *_: None)
    tower.blocks[4].mlp.forward = lambda x: x * float(x.sum() > 0) if x.sum() > 0 else x
    run(tower, make_inputs(tower))
    plain, gated, hooked, untraceable = vitops.describe(tower).splitlines()[1:5]
    assert plain == "  blocks 0, 2: attention patched; compiled"
    assert gated.startswith("  block 1: attention left as it is, because GatedAttention.forward")
    assert hooked.startswith(
        "  block 3: attention patched; last ran uncompiled, because there are hooks inside it: put"
    )
    assert untraceable.startswith("  block 4: attention patched; last ran uncompiled, because torch.compile cannot")
    assert "branches on the values in a tensor, or takes a size from them, at test_describe.py:" in untraceable
