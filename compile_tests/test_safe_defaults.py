"""Compiling keeps Inductor's checks, leaves the process as it was, and never trusts a stale cache."""

import copy
import gc
import shutil
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import compile_fx
from torch.utils.checkpoint import checkpoint

import vitops
from tests.support.docs import ROOT
from tests.support.encoders import Block, noise
from tests.support.fresh import output_of
from tests.support.towers import DEVICE, assert_near
from vitops._internals import torch as internals
from vitops.integrations.inductor.backend import backend

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="its tensors are on the CPU")

HEADER = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"


@pytest.fixture
def options(monkeypatch):
    """Inductor is left out, and the list gains the options of each graph."""
    given = []
    monkeypatch.setattr(internals, "inductor", lambda graph, _, config_patches: given.append(config_patches) or graph)
    return given


def test_another_librarys_wrong_fake_is_caught():
    with torch.library._scoped_library("careless", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x.T.contiguous().T, "CPU")
        torch.library.register_fake("careless::same", lambda x: x.new_empty(x.shape), lib=library)
        hidden = torch.compiler.allow_in_graph(lambda x: torch.ops.careless.same(x))
        with pytest.raises(AssertionError, match="stride"):
            torch.compile(lambda x: hidden(x), backend=backend)(torch.arange(9.0).view(3, 3))


def settings():
    configs = torch._inductor.config, torch._dynamo.config, torch._functorch.config, torch.compiler.config
    return threading.active_count(), [each.get_config_copy() for each in configs]


@pytest.mark.usefixtures("small_calls_reach_our_op")
def test_nothing_else_in_the_process_changes(options, monkeypatch):
    for name in ("disable", "freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, partial(pytest.fail, f"gc.{name} was called"))
    with torch._inductor.config.patch(unsafe_marked_cacheable_functions={"mine": "1"}):
        before = settings()
        vitops.compile(nn.Sequential(Block()))(noise(2, 5, 32))
        assert settings() == before
    (given,) = options
    assert given["unsafe_marked_cacheable_functions"]["mine"] == "1"
    passes = {"joint_custom_pre_pass", "post_grad_custom_post_pass"}
    assert given.keys() == {"fallback_random", "unsafe_marked_cacheable_functions", *passes}


@pytest.mark.parametrize(("users", "seen"), [(8, 256), (3, 3), (999, 999)])
def test_a_users_limit_of_graphs_holds(users, seen):
    limits = []
    with torch._dynamo.config.patch(recompile_limit=users):
        noting = lambda graph, _: limits.append(torch._dynamo.config.recompile_limit) or graph  # noqa: E731
        vitops.compile(nn.Sequential(Block()), backend=noting)(noise(2, 5, 32))
    assert limits == [seen]


@pytest.mark.parametrize(
    ("widths", "mode", "variable", "has_header"),
    [
        ((8, 8, 16), None, None, False),
        ((8, 8, 16), None, "1", True),
        ((8, 16, 24), None, None, True),
        ((8,), "max-autotune", None, True),
    ],
)
@torch.no_grad()
def test_inductors_header_is_precompiled_where_that_pays(options, monkeypatch, widths, mode, variable, has_header):
    monkeypatch.setenv(HEADER, variable) if variable else monkeypatch.delenv(HEADER)
    for _ in range(3):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, width) for width in widths)).eval()
        vitops.compile(model, mode=mode)[0](torch.zeros(3, 2, 8))
    assert [each.get("cpp_cache_precompile_headers", True) for each in options] == [has_header] * 3


@pytest.mark.slow
@torch.no_grad()
def test_a_block_compiles_without_that_header(monkeypatch):
    monkeypatch.delenv(HEADER)
    stock, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8)).eval(), torch.randn(3, 2, 8)
    torch.testing.assert_close(vitops.compile(copy.deepcopy(stock))(x), stock(x))


class ImageBlock(Block):
    """With a batch of one, its graph has no size that is a symbol."""

    def forward(self, x):
        return super().forward(x.flatten(1, 2)).view(x.shape)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 hides the failure until the backward pass")
@pytest.mark.parametrize(("kind", "shape"), [(Block, (2, 5, 32)), (ImageBlock, (1, 2, 3, 32))])
def test_a_backward_pass_that_cannot_be_compiled(kind, shape, monkeypatch):
    def inner(graph, inputs, is_backward=False, **_):
        if is_backward:
            raise RuntimeError("no backward pass")
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    monkeypatch.setattr(internals, "inductor", partial(compile_fx.compile_fx, inner_compile=inner))
    stock, x = nn.Sequential(kind()), noise(*shape)
    gradients = lambda model: torch.autograd.grad(model(x).square().sum(), [*model.parameters()])  # noqa: E731
    model = vitops.compile(copy.deepcopy(stock))
    with pytest.warns(UserWarning, match="a block runs uncompiled, because .* no backward pass"):
        assert_near(gradients(model), gradients(stock))
    assert_near(gradients(model), gradients(stock))
    with pytest.raises(Exception, match="no backward pass"):
        vitops.compile(copy.deepcopy(stock), fullgraph=True)(x)


def attend_in_a_checkpoint(x, weight):
    q = F.linear(x, weight).view(-1, 4, 64)
    offsets = torch.tensor([0, 9, len(x)])
    return checkpoint(lambda q: vitops.varlen_attention(q, q, q, offsets).square(), q, use_reentrant=False)


@pytest.mark.parametrize("name", ["inductor", backend])
def test_a_float32_graph_whose_backward_pass_runs_under_autocast(name):
    """The backward graph holds `linear`, and `varlen_attention` to work its output out again."""
    inputs = noise(64, 256).requires_grad_(), (noise(256, 256) / 16).requires_grad_()
    exact = torch.autograd.grad(attend_in_a_checkpoint(*(x.double() for x in inputs)).sum(), inputs)
    out = torch.compile(attend_in_a_checkpoint, backend=name, fullgraph=True)(*inputs).sum()
    with torch.autocast("cpu"), torch.device("cpu"):
        assert_near(torch.autograd.grad(out, inputs), exact, 1e-4)


@pytest.mark.slow
def test_a_float32_package_that_runs_under_autocast(tmp_path):
    class Attention(nn.Module):
        def forward(self, q, offsets):
            return vitops.varlen_attention(q, q, q, offsets) + 1

    inputs = noise(64, 4, 64), torch.tensor([0, 9, 64])
    program = torch.export.export(Attention(), inputs)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "attention.pt2"))
    package, expected = torch._inductor.aoti_load_package(path), Attention()(*inputs)
    with torch.autocast("cpu"):
        assert_near(package(*inputs), expected)


GRADIENT = """
import sys, torch, vitops
from torch._dynamo.utils import counters
from vitops.integrations.inductor.backend import backend
assert vitops.__file__.startswith(sys.path[0])
for name in ("inductor", backend):
    x = torch.ones(1, 1, requires_grad=True)
    torch.compile(lambda x: torch.ops.vitops.linear(x, torch.ops.vitops.linear(x, x)), backend=name)(x).sum().backward()
    print(x.grad.item())
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_the_cache_notices_a_changed_derivative(tmp_path):
    shutil.copytree(ROOT / "vitops", tmp_path / "vitops")
    run = lambda: output_of(GRADIENT, path=[tmp_path]).split()  # noqa: E731
    assert run()[:2] == ["3.0", "3.0"]
    assert run() == ["3.0", "3.0", "2"]
    source = tmp_path / "vitops/ops/linear.py"
    source.write_text(source.read_text().replace("_backward_op(inner,", "_backward_op(-inner,"))
    assert run() == ["1.0", "1.0", "0"]
