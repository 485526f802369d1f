"""Wraps the functions by which transformers and timm load a model, and puts them back."""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from vitops._internals import timm
from vitops.integrations.imports import ImportWatch

Handler = Callable[[nn.Module, str], None]  # It takes a model and the name that it was loaded by.


class _Wrapped(NamedTuple):
    owner: object
    name: str
    stock: object
    ours: object

    def is_in_place(self) -> bool:
        return vars(self.owner).get(self.name) is self.ours


_handler: Handler | None = None
_wrapped: list[_Wrapped] = []
_lock = threading.Lock()
# This holds the models that were loaded inside the load that is going on, and is None outside one.
_inner: ContextVar[dict[nn.Module, str] | None] = ContextVar("vitops_inner_models", default=None)


def watch(handler: Handler) -> None:
    """Hand each model that is loaded from now on to `handler`, in place of any earlier one."""
    global _handler
    _handler = handler
    _imports.start()


def stop() -> None:
    """A wrapper of ours that another library has wrapped in turn stays, and only passes calls on."""
    global _handler
    _handler = None
    _imports.stop()
    with _lock:
        for each in [each for each in _wrapped if each.is_in_place()]:
            setattr(each.owner, each.name, each.stock)
            _wrapped.remove(each)


def why_timm_is_missed() -> str | None:
    if "timm" not in sys.modules or hasattr(sys.modules.get(timm.FACTORY), timm.BUILDER_LOOKUP):
        return None
    return f"this release of timm has no {timm.FACTORY}.{timm.BUILDER_LOOKUP}, so its models run as they are"


def _wrap(owner: object, name: str, wrapper_for: Callable[[Any], object]) -> None:
    with _lock:
        if (
            _handler
            and name in vars(owner)
            and not any(each.owner is owner and each.is_in_place() for each in _wrapped)
        ):
            stock = vars(owner)[name]
            ours = wrapper_for(stock)
            _wrapped.append(_Wrapped(owner, name, stock, ours))
            setattr(owner, name, ours)


def _wrap_transformers(module: ModuleType) -> None:
    def wrapper_for(stock: Any) -> object:
        @wraps(getattr(stock, "__func__", stock))
        def from_pretrained(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            # Another library may have put any callable in the place of the class method.
            method = stock.__get__(None, cls) if hasattr(stock, "__get__") else stock
            return _load(partial(method, *args, **kwargs))

        return classmethod(from_pretrained)

    if hasattr(module, "PreTrainedModel"):
        _wrap(module.PreTrainedModel, "from_pretrained", wrapper_for)


def _wrap_timm(module: ModuleType) -> None:
    """A wrapper of `create_model` itself would miss the code that has imported that name already."""

    def wrapper_for(stock: Any) -> object:
        @wraps(stock)
        def find_builder(model_name: str, *args: Any, **kwargs: Any) -> Any:
            build = stock(model_name, *args, **kwargs)
            return wraps(build)(lambda *args, **kwargs: _load(partial(build, *args, **kwargs), model_name))

        return find_builder

    _wrap(module, timm.BUILDER_LOOKUP, wrapper_for)


def _load(load: Callable[[], Any], name: str | None = None) -> Any:
    """A model that is loaded inside another waits for it, since until then it may lack its weights or be changed."""
    handler, outer = _handler, _inner.get()
    if handler is None:
        return load()
    models: dict[nn.Module, str] = {} if outer is None else outer
    token = _inner.set(models)
    try:
        loaded = load()
    finally:
        _inner.reset(token)
    model = loaded[0] if isinstance(loaded, tuple) and loaded else loaded  # `output_loading_info` makes it a pair.
    if isinstance(model, nn.Module):
        for part in model.modules():
            models.pop(part, None)
        models[model] = name or str(getattr(model, "name_or_path", None) or "")
    if outer is None:
        for each in models.items():
            handler(*each)
    return loaded


_imports = ImportWatch({"transformers.modeling_utils": _wrap_transformers, timm.FACTORY: _wrap_timm})
