"""Stand in for the `flash_attn` package, in this process alone."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import einops

from vitops.compat import _attention, _kvcache, _padding, _rotary, _rotary_embedding
from vitops.kernels.flash.versions import STAND_IN

# Model code reads it to learn what the functions take. transformers also asks for an installed distribution, which a
# stand-in lacks, so it does not believe in kernels.
_VERSION = "2.8.3"
_WHAT_IT_IS = "the stand-in from vitops.compat.install(), which has only part of flash-attn"


def install() -> None:
    """Make `import flash_attn` give these functions. It does nothing where the real package loads."""
    try:
        if hasattr(importlib.import_module("flash_attn"), "flash_attn_func"):  # flash-attn 4 has only a subpackage
            return
    except Exception:  # a build for another torch can raise anything, and leave some of its modules behind
        for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
            del sys.modules[name]
    attention = _functions_of(_attention) | _functions_of(_kvcache)
    rotary = dict.fromkeys(("apply_rotary_emb", "apply_rotary_emb_func"), _rotary.apply_rotary_emb)
    _add("flash_attn", attention | {"__version__": _VERSION})
    _add("flash_attn.flash_attn_interface", attention | {STAND_IN: True})
    # Model code also imports from there what flash-attn's module has itself imported.
    reexported = {"rearrange": einops.rearrange, "repeat": einops.repeat}
    _add("flash_attn.bert_padding", _functions_of(_padding) | reexported)
    _add("flash_attn.layers", {})
    _add("flash_attn.layers.rotary", rotary | _functions_of(_rotary_embedding))
    _add("flash_attn.ops", {})
    _add("flash_attn.ops.triton", {})
    _add("flash_attn.ops.triton.rotary", {"apply_rotary": _rotary.apply_rotary})


def _functions_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__}
    return {name: each for name, each in own.items() if not name.startswith("_")}


def _add(name: str, contents: dict[str, Any]) -> None:
    def missing(attribute: str) -> NoReturn:
        raise AttributeError(f"module {name!r} has no attribute {attribute!r}: it is {_WHAT_IT_IS}")

    # Python shows a module's origin or file in its `repr`, and in the error of `from flash_attn import x`.
    spec = ModuleSpec(name, None, origin=f"<{_WHAT_IT_IS}>", is_package=True)
    spec.has_location = True
    # flash-attn 4 has made the package already, and its subpackage must stay importable.
    module = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    spec.submodule_search_locations = getattr(module, "__path__", [])
    vars(module).update(contents, __spec__=spec, __file__=spec.origin, __getattr__=missing)
    parent, _, own_name = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own_name, module)
