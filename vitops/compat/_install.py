"""Stand in for the `flash_attn` package, in this process alone."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from vitops.compat import _attention, _padding, _rotary
from vitops.kernels.flash.versions import STAND_IN

# Model code reads it to learn what the functions take. transformers also asks for an installed distribution, which a
# stand-in lacks, so it does not believe in kernels.
_VERSION = "2.8.3"


def install() -> None:
    """Make `import flash_attn` give these functions. It does nothing where the real package loads."""
    try:
        if hasattr(importlib.import_module("flash_attn"), "flash_attn_func"):  # flash-attn 4 has only a subpackage
            return
    except Exception:  # a build for another torch can raise anything, and leave some of its modules behind
        for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
            del sys.modules[name]
    attention, rotary = _functions_of(_attention), _rotary.apply_rotary_emb
    _add("flash_attn", attention | {"__version__": _VERSION})
    _add("flash_attn.flash_attn_interface", attention | {STAND_IN: True})
    _add("flash_attn.bert_padding", _functions_of(_padding))
    _add("flash_attn.layers", {})
    _add("flash_attn.layers.rotary", {"apply_rotary_emb": rotary, "apply_rotary_emb_func": rotary})


def _functions_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__}
    return {name: each for name, each in own.items() if not name.startswith("_")}


def _add(name: str, contents: dict[str, Any]) -> None:
    module = sys.modules.setdefault(name, importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True)))
    vars(module).update(contents)
    parent, _, own_name = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own_name, module)
