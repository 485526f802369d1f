"""The proof that a module computes our formula: its class's own code and our formula agree on a tiny twin of it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops.integrations.arguments import positional_names
from vitops.integrations.notices import first_line
from vitops.integrations.rewrites import Rewrite, rewrite_of
from vitops.integrations.source import names_reached
from vitops.integrations.threads import on_its_own_thread
from vitops.integrations.transformers.sam import formula
from vitops.kernels.choice.registry import use_backend

Settings = tuple[tuple[str, Any], ...]

_WIDTH, _HEAD_SIZE, _TOLERANCE = 8, 6, 1e-5
# Each has a grid's rows and columns, and the lengths of its two tables, which fit, shrink and stretch.
_TRIALS = ((3, 4, 5, 7), (4, 2, 11, 7), (5, 4, 3, 5))


@dataclass(frozen=True)
class Proof:
    """It holds while a module has these settings, and its code is what `rewrite` saw."""

    rewrite: Rewrite
    settings: Settings
    names: tuple[str, ...]  # the positional parameters of `forward`
    heads: int
    scale: float | None
    outputs: int  # the length of the tuple that `forward` returns
    returns_weights: bool  # unasked
    holds_in_training: bool


def settings_of(module: nn.Module) -> Settings:
    """The numbers and flags that its code may read."""
    read = names_reached(type(module), {}) - {"training"}
    is_plain = (bool, int, float, str, type(None))
    return tuple((name, each) for name, each in vars(module).items() if name in read and isinstance(each, is_plain))


def prove(kind: type[nn.Module], settings: Settings) -> Proof | str:
    """The proof, or why there is none."""
    import transformers

    if cause := (rewrite := rewrite_of(kind)).why_replaced():
        return cause
    try:
        found = on_its_own_thread(_by_trial, kind, dict(settings))
    except Exception as error:
        name, version = kind.__name__, transformers.__version__
        return f"{name} in transformers {version} is not what vitops expects ({first_line(error)}): try another release"
    return Proof(rewrite, settings, positional_names(kind.forward), *found)


@torch.no_grad()
def _by_trial(kind: type[nn.Module], settings: dict[str, Any]) -> tuple[int, float | None, int, bool, bool]:
    heads = settings.get("num_attention_heads") or settings["num_heads"]
    trials = [_twin(kind, settings, heads, *sizes) for sizes in _TRIALS]

    def agrees(scale: float | None, training: bool) -> bool:
        with torch.random.fork_rng(devices=[]), use_backend("reference"):
            before = torch.get_rng_state()
            for twin, states in trials:
                stock, ours = kind.forward(twin.train(training), states)[0], formula.attend(twin, states, heads, scale)
                if ours.shape != stock.shape or not (ours - stock).norm() <= _TOLERANCE * stock.norm():
                    return False
            return torch.equal(before, torch.get_rng_state())  # A small rate of dropout may have dropped nothing.

    # The classes that call SDPA have a `scale` and a `dropout`, and use neither.
    for scale in (None, settings.get("scale")):
        if agrees(scale, training=False):
            outputs = kind.forward(*trials[0])
            if type(outputs) is tuple:
                return heads, scale, len(outputs), any(x is not None for x in outputs[1:]), agrees(scale, training=True)
    raise ValueError("a tiny copy gives other outputs once it is patched")


def _twin(
    kind: type[nn.Module], settings: dict[str, Any], heads: int, rows: int, columns: int, *lengths: int
) -> tuple[nn.Module, Tensor]:
    """A module and its input. It holds no modules or parameters, so no hook or loader of a user's can reach it."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    twin = kind.__new__(kind)
    nn.Module.__init__(twin)
    vars(twin).update(
        settings,
        qkv=partial(F.linear, weight=noise(3 * heads * _HEAD_SIZE, _WIDTH) * _WIDTH**-0.5),
        proj=partial(F.linear, weight=noise(_WIDTH, heads * _HEAD_SIZE)),
        rel_pos_h=noise(lengths[0], _HEAD_SIZE) / 2,
        rel_pos_w=noise(lengths[1], _HEAD_SIZE) / 2,
    )
    return twin, noise(2, rows, columns, _WIDTH)
