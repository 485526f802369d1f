"""The proof that a module computes our formula: its class's own code and our formula agree on a tiny twin of it."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitops._internals.torch import guard_identity
from vitops.integrations.arguments import positional_names
from vitops.integrations.notices import first_line
from vitops.integrations.source import names_reached
from vitops.integrations.transformers.inspection import is_library_code
from vitops.integrations.transformers.sam import formula
from vitops.kernels.choice.registry import use_backend

Settings = tuple[tuple[str, Any], ...]
Functions = tuple[tuple[str, Callable[..., Any]], ...]

_WIDTH, _HEAD_SIZE, _TOLERANCE = 8, 6, 1e-5
# Each has a grid's rows and columns, and the lengths of its two tables, which fit, shrink and stretch.
_TRIALS = ((3, 4, 5, 7), (4, 2, 11, 7), (5, 4, 3, 5))


@dataclass(frozen=True)
class Proof:
    """It holds while a module has these methods and settings, and its file these functions."""

    methods: Functions
    home: str  # This names that file's module.
    functions: Functions
    settings: Settings
    names: tuple[str, ...]  # These are the positional parameters of `forward`.
    heads: int
    scale: float | None
    outputs: int  # This is the length of the tuple that `forward` returns.
    returns_weights: bool  # This is true if it does so unasked.
    holds_in_training: bool

    def replaced_function(self) -> str | None:
        # Dynamo does not guard an `is` between functions that torch.jit has wrapped, and in torch 2.9 cannot trace it.
        for name, _ in self.functions:
            guard_identity(getattr(sys.modules[self.home], name, None))
        return self._first_replaced()

    @torch.compiler.assume_constant_result
    def _first_replaced(self) -> str | None:
        home = sys.modules[self.home]
        return next((name for name, each in self.functions if getattr(home, name, None) is not each), None)


def settings_of(module: nn.Module) -> Settings:
    """The numbers and flags that its code may read."""
    read = names_reached(type(module), {}) - {"training"}
    is_plain = (bool, int, float, str, type(None))
    return tuple((name, each) for name, each in vars(module).items() if name in read and isinstance(each, is_plain))


def prove(kind: type[nn.Module], settings: Settings) -> Proof | str:
    """The proof, or why there is none."""
    import transformers

    read = sorted(names_reached(kind, {}))
    methods = {name: getattr(kind, name, None) for name in ("forward", *read) if name == "forward" or _adds(kind, name)}
    home = kind.forward.__module__
    functions = tuple((name, each) for name in read if inspect.isfunction(each := vars(sys.modules[home]).get(name)))
    for name, each in (*methods.items(), *functions):
        if inspect.isfunction(each) and not is_library_code(each):
            return f"{kind.__name__} runs a {name} that is not transformers' own"
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad(), use_backend("reference"):
            found = _by_trial(kind, dict(settings))
    except Exception as error:
        version = transformers.__version__
        return f"{kind.__name__} in transformers {version} is not what vitops expects ({first_line(error)})"
    names = positional_names(kind.forward)
    return Proof(tuple(methods.items()), home, functions, settings, names, *found)  # type: ignore[arg-type]


def _adds(kind: type, name: str) -> bool:
    return callable(getattr(kind, name, None)) and not hasattr(nn.Module, name)


def _by_trial(kind: type[nn.Module], settings: dict[str, Any]) -> tuple[int, float | None, int, bool, bool]:
    heads = settings.get("num_attention_heads") or settings["num_heads"]
    trials = [_twin(kind, settings, heads, *sizes) for sizes in _TRIALS]

    def agrees(scale: float | None, training: bool) -> bool:
        with torch.random.fork_rng(devices=[]):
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
