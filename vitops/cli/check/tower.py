"""Compiled towers, on whichever backends the default choice picks. The yardstick is the stock tower on the CPU."""

import copy
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import vitops
from vitops.cli.check.tasks import NotApplicableError
from vitops.cli.towers import random_inputs, tiny_tower
from vitops.testing._accuracy import assert_accurate

_GRIDS = ([[1, 18, 12], [2, 6, 10]], [[1, 22, 26]])
# Each bucket is seen, recorded, and replayed on other images. The last input is past them all.
_BUCKETED = (
    *[[[1, 16, 16]]] * 2,
    [[1, 4, 6], [1, 10, 12]],
    *[[[2, 12, 14]]] * 2,
    [[3, 10, 10]],
    [[1, 2, 40]],
    [[1, 66, 64]],
)
_OFFSETS = ([0, 64, 100, 330], [0, 20, 290])


@torch.no_grad()
def compiled_tower(dtype: torch.dtype, device: torch.device) -> None:
    """A tiny Qwen2.5-VL tower is as accurate compiled as it is stock, and a second grid compiles nothing."""
    _compare(*_qwen(_GRIDS), dtype, device)


def compiled_training(dtype: torch.dtype, device: torch.device) -> None:
    _compare(*_qwen(_GRIDS), dtype, device)


@torch.no_grad()
def buckets(dtype: torch.dtype, device: torch.device) -> None:
    """With CUDA graphs, whose outputs must also outlast the calls after them."""
    compiled = _compare(*_qwen(_BUCKETED), dtype, device, mode="reduce-overhead")
    if "CUDA graphs: 2 recorded" not in vitops.describe(compiled):
        raise AssertionError("the tower did not record one CUDA graph for each of two buckets")


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        qkv = self.qkv(x).view(-1, 3, 2, 64).permute(1, 2, 0, 3)
        images = [F.scaled_dot_product_attention(*each) for each in qkv.split(cu_seqlens.diff().tolist(), dim=2)]
        return x + self.out(torch.cat(images, dim=1).transpose(0, 1).flatten(1))  # type: ignore[no-any-return]


class _HandWritten(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([_Block(), _Block()])

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> tuple[Tensor]:
        for block in self.blocks:
            x = block(x, cu_seqlens)
        return (x,)


def hand_written(dtype: torch.dtype, device: torch.device) -> None:
    """A tower that loops over its images, forward and backward."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        tower, inputs = _HandWritten(), [(torch.randn(each[-1], 128), torch.tensor(each)) for each in _OFFSETS]
    if "attention patched; compiled" not in (account := vitops.describe(_compare(tower, inputs, dtype, device))):
        raise AssertionError(f"its blocks did not run as one graph on our op: {account}")


def _qwen(grids: Sequence[Any]) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    if find_spec("transformers") is None:
        raise NotApplicableError("needs transformers")
    tower = tiny_tower()
    return tower, [random_inputs(tower, sizes) for sizes in grids]


def _results(tower: nn.Module, x: Tensor, cuts: Tensor) -> dict[str, Tensor]:
    like = next(tower.parameters())
    out = tower(x.to(like), cuts.to(like.device))[0]
    if not out.requires_grad:
        return {"output": out}
    upstream = torch.arange(out.numel(), dtype=torch.float32).sin().view(out.shape).to(out)
    grads = torch.autograd.grad(out, list(tower.parameters()), upstream, materialize_grads=True)
    return {"output": out, "gradients": torch.cat([each.flatten() for each in grads])}


def _compare(
    tower: nn.Module, inputs: list[tuple[Tensor, Tensor]], dtype: torch.dtype, device: torch.device, **options: Any
) -> nn.Module:
    exact_tower, stock = copy.deepcopy(tower).double(), tower.to(dtype)
    compiled, results = vitops.compile(copy.deepcopy(stock).to(device), fullgraph=True, **options), []
    for index, each in enumerate(inputs):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results.append(_results(compiled, *each))
    for found, (x, cuts) in zip(results, inputs, strict=True):
        exact, pytorch = (_results(each, x.to(dtype), cuts) for each in (exact_tower, stock))
        for name, result in found.items():
            assert_accurate(f"{name} for {cuts.tolist()}", result, exact[name], pytorch[name])
    return compiled


CHECKS: dict[str, Callable[[torch.dtype, torch.device], None]] = {
    "compiled tower": compiled_tower,
    "compiled training": compiled_training,
    "hand-written tower": hand_written,
    "graph buckets": buckets,
}
