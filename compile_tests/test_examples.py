import copy
import importlib

import pytest
import torch
import torch.nn.functional as F

import vitops
from examples import loop_tower, mrope_attention
from examples.packed_vit import PackedViT
from vitops.testing import _oracle as oracle


def one_image(model, patches, rows, columns):
    """The example's model on one image, with no vitops op."""
    x = model.embed(patches)
    pairs = model.head_size // 4
    frequencies = 1e4 ** -(torch.arange(pairs, dtype=x.dtype) / pairs)
    angles = (torch.cartesian_prod(torch.arange(rows), torch.arange(columns))[..., None] * frequencies).flatten(1)
    for block in model.blocks:
        q, k, v = block.qkv(block.norm(x)).view(len(x), 3, block.heads, -1).unbind(1)
        q, k = (oracle.rotary(each, angles.cos(), angles.sin(), False) for each in (q, k))
        x = x + block.proj(oracle.attention(q, k, v, (len(x),), (len(x),))[0].flatten(1))
        x = x + block.mlp(x)
    return x


@torch.no_grad()
def test_packed_vit(graphs):
    torch.manual_seed(0)
    model = PackedViT()
    compiled, exact = torch.compile(model, fullgraph=True, dynamic=True), copy.deepcopy(model).double()
    for sizes in ([(4, 6), (9, 5)], [(14, 14), (2, 3), (7, 1), (1, 1)]):
        images = [3 * torch.randn(rows * columns, 768) for rows, columns in sizes]
        expected = torch.cat(
            [one_image(exact, image.double(), *size) for image, size in zip(images, sizes, strict=True)]
        )
        out = compiled(torch.cat(images), torch.tensor([(1, *size) for size in sizes]))
        torch.testing.assert_close(out, expected.float())
    assert graphs() == 1


@pytest.mark.parametrize(
    ("family", "config_name", "rotary_name", "rope"),
    [
        ("qwen2_5_vl", "Qwen2_5_VLTextConfig", "Qwen2_5_VLRotaryEmbedding", mrope_attention.QWEN2_5_VL),
        ("qwen3_vl", "Qwen3VLTextConfig", "Qwen3VLTextRotaryEmbedding", mrope_attention.QWEN3_VL),
    ],
)
def test_mrope_attention(family, config_name, rotary_name, rope):
    transformers = pytest.importorskip("transformers")
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    parameters = {"rope_type": "default", "rope_theta": rope["theta"], "mrope_section": list(rope["sections"])}
    config = getattr(transformers, config_name)(hidden_size=512, num_attention_heads=4, rope_parameters=parameters)
    torch.manual_seed(0)
    q, k, v, positions = (
        torch.randn(12, 4, 128),
        torch.randn(12, 2, 128),
        torch.randn(12, 2, 128),
        torch.randint(900, (3, 12)),
    )

    cos, sin = getattr(modeling, rotary_name)(config)(q, positions[:, None])
    stock_q, stock_k = modeling.apply_rotary_pos_emb(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin)
    prompts = zip(*(x.split([7, 5], dim=2) for x in (stock_q, stock_k, v.transpose(0, 1)[None])), strict=True)
    expected = torch.cat(
        [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in prompts], 2
    )

    out = mrope_attention.causal_attention(q, k, v, positions, torch.tensor([0, 7, 12]), rope)
    torch.testing.assert_close(out, expected[0].transpose(0, 1))


@torch.no_grad()
def test_the_packed_vit_takes_one_call_too(graphs):
    stock = PackedViT()
    model = vitops.compile(copy.deepcopy(stock), backend="eager", fullgraph=True)
    for grid in map(torch.tensor, ([[1, 4, 6], [1, 9, 5]], [[1, 14, 14]], [[1, 2, 3]] * 5)):
        patches = torch.randn(int(grid.prod(1).sum()), 768)
        torch.testing.assert_close(model(patches, grid), stock(patches, grid))
    assert graphs() == 1


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch traces slices by a tensor from 2.10 on")
def test_loop_tower(capsys):
    loop_tower.main("eager")
    stock, ours = capsys.readouterr().out.splitlines()
    assert not stock.startswith("torch.compile: graph breaks 0")
    assert ours == "vitops.compile: graph breaks 0, graphs 1"
