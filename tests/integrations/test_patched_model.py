"""A patched model is still the user's model."""

import copy
import inspect
import io

import pytest
import torch

import vitops
from tests.support.models import generate, make_model, make_prompt
from tests.support.packs import DEVICE
from tests.support.towers import (
    FAMILY_NAMES,
    GRID_NAMES,
    GRIDS,
    assert_near,
    make_inputs,
    make_tower,
    run,
    stock_and_copy,
)

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def pair():
    stock, patched = stock_and_copy()
    return stock, vitops.patch(patched)


def attributes(model):
    return {(path, name): value for path, module in model.named_modules() for name, value in vars(module).items()}


def assert_same_attributes(before, after):
    assert list(before) == list(after)
    assert all(before[key] is after[key] for key in before)


def uses_our_ops(tower):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(tower, make_inputs(tower))
    return any(event.name.startswith("vitops::") for event in profile.events())


def test_generates_the_same_tokens():
    model = make_model()
    prompts = [make_prompt("astronaut"), make_prompt("coffee")]
    expected = [generate(model, prompt) for prompt in prompts]
    assert expected[0] != expected[1]  # so the image matters
    assert vitops.patch(model) is model
    assert vitops.explain(generate, model, prompts[0]).backend
    assert [generate(model, prompt) for prompt in prompts] == expected
    vitops.compile(model, backend="eager")
    assert [generate(model, prompt) for prompt in prompts] == expected


@pytest.mark.parametrize("backend", ["cpu", "sdpa", "reference"])
def test_under_a_forced_backend(pair, backend):
    stock, patched = (tower.cpu() for tower in pair)
    inputs = [x.cpu() for x in make_inputs(stock)]
    with vitops.use_backend(backend):
        assert_near(run(patched, inputs), run(stock, inputs))


def test_patching_twice_and_forward_change_no_attribute(pair):
    _, patched = pair
    before = attributes(patched)
    run(vitops.patch(patched), make_inputs(patched))
    assert_same_attributes(before, attributes(patched))


def test_unpatch_restores_stock_bitwise():
    tower = make_tower()
    inputs, before = make_inputs(tower), attributes(tower)
    expected = run(tower, inputs)
    assert vitops.unpatch(vitops.compile(tower)) is tower
    assert_same_attributes(before, attributes(tower))
    assert_near(run(tower, inputs), expected, tolerance=0)


@pytest.mark.parametrize("attention_only", [False, True])
def test_another_instance_with_the_same_config_is_untouched(attention_only):
    tower = make_tower()
    twin, settings, random_state = type(tower)(tower.config).to(DEVICE), tower.config.to_dict(), torch.get_rng_state()
    vitops.patch(tower, attention_only=attention_only)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert twin.config is tower.config
    assert (tower.config.to_dict(), tower.config._attn_implementation) == (settings, "sdpa")
    assert uses_our_ops(tower)
    assert not uses_our_ops(twin)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_on_its_own_weights(pair, duplicate):
    stock, patched = pair
    twin, inputs = duplicate(patched), make_inputs(stock)
    for parameter in patched.parameters():
        parameter.zero_()
    assert uses_our_ops(twin)
    assert_near(run(twin, inputs), run(stock, inputs))


def test_a_data_parallel_replica_runs_on_its_own_weights(pair):
    def replicate(module):  # what torch.nn.parallel.replicate does for each GPU
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.clone())
        return replica

    stock, patched = pair
    replica, inputs = replicate(patched), make_inputs(stock)
    for parameter in patched.parameters():
        parameter.zero_()
    assert_near(run(replica, inputs), run(stock, inputs))


def test_state_dict_and_save_pretrained(tmp_path):
    model, prompt = make_model(), make_prompt()
    model.save_pretrained(tmp_path / "stock")
    keys = list(model.state_dict())
    vitops.compile(model).save_pretrained(tmp_path / "patched")
    assert list(model.state_dict()) == keys
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    loaded = vitops.patch(type(model).from_pretrained(tmp_path / "patched"))
    assert generate(loaded, prompt) == generate(vitops.unpatch(model), prompt)


@pytest.mark.parametrize("name", GRID_NAMES)
def test_a_cast_leaves_the_rotary_frequencies_exact(name):
    stock, patched = stock_and_copy(name)
    for parameter in stock.parameters():
        parameter.copy_(parameter.bfloat16())
    inputs = make_inputs(stock, GRIDS[8])
    assert run(vitops.patch(patched).bfloat16(), inputs).last_hidden_state.dtype == torch.bfloat16
    assert_near(run(patched.float(), inputs), run(stock, inputs))


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_loading_through_the_meta_device(name):
    stock = make_tower(name)
    with torch.device("meta"):
        tower = vitops.patch(type(stock)(stock.config).eval())
    tower.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    for path, buffer in stock.named_buffers():  # No checkpoint holds them.
        tower.get_buffer(path).copy_(buffer)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


def test_shapes_on_the_meta_device(pair):
    stock, patched = pair
    pixels, grid_thw = make_inputs(stock)
    assert patched.to("meta")(pixels.to("meta"), grid_thw).pooler_output.shape == stock(pixels, grid_thw)[1].shape


@pytest.mark.parametrize("spoil", [torch.Tensor.bfloat16, torch.Tensor.half, lambda x: x.half().bfloat16()])
def test_patching_after_the_frequencies_were_rounded(spoil):
    stock, tower = stock_and_copy()
    for buffer in tower.buffers():
        buffer.copy_(spoil(buffer))
    assert_near(run(vitops.patch(tower), make_inputs(stock)), run(stock, make_inputs(stock)))


def test_assigning_weights_to_a_tower_built_on_the_meta_device():
    stock = make_tower()
    with torch.device("meta"):
        tower = vitops.patch(type(stock)(stock.config).eval())
    tower.load_state_dict(stock.state_dict(), assign=True)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


def test_patching_under_init_empty_weights():
    accelerate = pytest.importorskip("accelerate")
    stock = make_tower()
    with accelerate.init_empty_weights():
        tower = vitops.patch(type(stock)(stock.config))
    tower.load_state_dict(stock.state_dict(), assign=True)
    assert_near(run(tower, make_inputs(stock)), run(stock, make_inputs(stock)))


def test_a_config_with_a_stray_size():
    stock, tower = stock_and_copy("paddleocr_vl", temporal_patch_size=2)
    assert_near(run(vitops.patch(tower), make_inputs(stock)), run(stock, make_inputs(stock)))


def test_calling_conventions(pair):
    stock, patched = pair
    pixels, grid_thw = make_inputs(stock)
    assert list(inspect.signature(patched.forward).parameters) == list(inspect.signature(stock.forward).parameters)
    assert_near(patched(grid_thw=grid_thw, hidden_states=pixels), stock(pixels, grid_thw))
    assert_near(patched(pixels, grid_thw, return_dict=False), stock(pixels, grid_thw, return_dict=False))
    one_segment = torch.tensor([0, len(pixels)], device=DEVICE)
    assert_near(patched(pixels, grid_thw, cu_seqlens=one_segment), stock(pixels, grid_thw, cu_seqlens=one_segment))
    with pytest.raises(TypeError, match="grid_thw"):
        patched(pixels)


def test_a_model_loaded_for_flash_attention(pair):
    stock, patched = pair
    patched.config._attn_implementation_internal = "flash_attention_2"
    assert_near(run(patched, make_inputs(stock)), run(stock, make_inputs(stock)))


@pytest.mark.parametrize("hooks_first", [True, False])
def test_accelerates_device_hooks(hooks_first):
    hooks = pytest.importorskip("accelerate.hooks")
    stock, tower = stock_and_copy()
    if not hooks_first:
        vitops.patch(tower)
    for module in tower.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook(torch.device(DEVICE)))
    vitops.patch(tower)
    inputs = make_inputs(stock)
    assert uses_our_ops(tower)
    assert_near(run(tower, inputs), run(stock, inputs))
    assert_near(run(vitops.unpatch(tower), inputs), run(stock, inputs), tolerance=0)
    assert hasattr(tower.blocks[0].attn, "_hf_hook")
