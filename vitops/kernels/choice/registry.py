"""The one place that picks a backend."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from threading import RLock

import torch

from vitops.kernels import composed_bias, devices
from vitops.kernels.backend import Backend
from vitops.kernels.calls import AttentionCall, Call, features_of, kind_of
from vitops.kernels.choice import measured, plugins, tuning
from vitops.kernels.known_offsets import bounds

_backends: dict[str, Backend] = {}  # highest priority first
_unavailable: dict[str, str | None] = {}
_chosen: dict[Hashable, Backend] = {}  # for each kind of call
_changes = 0
_MAX_KINDS = 256
_plugins_loaded = False
_plugins_started = False
_plugin_lock = RLock()
_forced: ContextVar[str | None] = ContextVar("vitops_forced_backend", default=None)
_dry_run: ContextVar[bool] = ContextVar("vitops_dry_run", default=False)


class Chosen(BaseException):
    """Ends a dry run at its first kernel. Not an `Exception`, so that a model's own handlers let it pass."""

    def __init__(self, call: Call | str) -> None:
        self.call = call  # or the name of the one backend that has a kernel for it


def add(backend: Backend) -> None:
    global _backends
    if backend.name in _backends:
        raise ValueError(f"a backend named {backend.name!r} is already registered")
    # Rebound rather than mutated: another thread may be walking the old table.
    ranked = sorted([backend, *_backends.values()], key=lambda each: -each.priority)
    _backends = {each.name: each for each in ranked}
    forget_choices()


def _load_plugins() -> None:
    """At first need, so that `import vitops` imports no other package."""
    global _backends, _plugins_loaded, _plugins_started
    with _plugin_lock:
        if _plugins_started:  # by a thread that has now finished, or by this one, whose plugin is calling back
            return
        _plugins_started = True
        for plugin in plugins.installed():
            before = _backends
            try:
                plugin.load()()
            except Exception as error:
                _backends = before
                add(plugins.failed(plugin, error, taken=before))
        _plugins_loaded = True


def backends() -> list[Backend]:
    _load_plugins()
    return list(_backends.values())


def find(name: str) -> Backend:
    _load_plugins()
    if name not in _backends:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(_backends)}")
    return _backends[name]


def why_unavailable(backend: Backend) -> str | None:
    if backend.name not in _unavailable:
        try:
            reason = backend.unavailable() if backend.unavailable else None
        except Exception as error:  # a broken optional package can raise anything on import
            reason = f"{type(error).__name__}: {error}"
        _unavailable[backend.name] = reason
    return _unavailable[backend.name]


def why_unable(backend: Backend, call: Call) -> str | None:
    """Why `backend` cannot run `call`, even when forced."""
    if getattr(backend, call.kernel) is None:
        return f"has no {call.kernel} kernel"
    call = _as_given_to(backend, call)
    if lacking := [name for name in features_of(call) if name not in backend.features]:
        return f"takes no {' and no '.join(lacking)}"
    return (backend.declines and backend.declines(call)) or why_unavailable(backend)


def must_compose(backend: Backend, call: Call) -> bool:
    return isinstance(call, AttentionCall) and call.row_bias is not None and "grid_bias" not in backend.features


def _as_given_to(backend: Backend, call: Call) -> Call:
    if isinstance(call, AttentionCall) and must_compose(backend, call):
        return composed_bias.shapes_of(call)
    return call


def why_not_default(backend: Backend, call: Call) -> str | None:
    return _why_unsuited(backend, call) or _why_slower(backend, call)


def _why_unsuited(backend: Backend, call: Call) -> str | None:
    reason = why_unable(backend, call) or (backend.defers and backend.defers(_as_given_to(backend, call)))
    if not reason and must_compose(backend, call):
        for name, other in _backends.items():
            if "grid_bias" in other.features and other.priority > 0 and _is_suited(name, call):
                return f"{name} adds the bias in its kernel, where this would take it as wider heads"
    return reason


def measured_ranking(call: Call) -> tuple[str, ...]:
    return measured.ranking(call, _backends)


def check_tuned_names(device: torch.device) -> None:
    """Warn now of each name in the tuning file that no backend has, and not only when a call meets it."""
    registered = tuple(each.name for each in backends())
    for names in tuning.current(device).rankings.values():
        measured.as_registered(names, registered, device)


def _why_slower(backend: Backend, call: Call) -> str | None:
    ranking = measured_ranking(call)
    is_ranked = backend.name in ranking
    for name in ranking[: ranking.index(backend.name)] if is_ranked else ():
        if _is_suited(name, call):
            return f"{name} was measured to be faster on calls of this shape"
    if backend.yields_to and (better := backend.yields_to(call)):
        name, reason = better
        if not (is_ranked and name in ranking) and _is_suited(name, call):
            return reason
    return None


def _is_suited(name: str, call: Call) -> bool:
    return name in _backends and not _why_unsuited(_backends[name], call)


def has_fused_attention(device: torch.device, dtype: torch.dtype, but: str | None = None) -> bool:
    """The last in rank are asked first, since they import nothing."""
    ranked = (each for each in reversed(_backends.values() if _plugins_loaded else backends()) if each.name != but)
    return any(each.is_fused_on(device, dtype) and not why_unavailable(each) for each in ranked)


def has_plugin() -> bool:
    """Whether an attention kernel from outside vitops is available."""
    return any(each.is_external and each.attention and not why_unavailable(each) for each in backends())


def forced_name() -> str | None:
    return _forced.get()


def is_steered() -> bool:
    """By `use_backend` or `explain`."""
    return _forced.get() is not None or _dry_run.get()


def forced_for(call: Call) -> Backend | None:
    name = _forced.get()
    if name is None or getattr(_backends[name], call.kernel) is None:
        return None
    return _backends[name]


def choose(call: Call) -> Backend:
    if not _plugins_loaded:
        _load_plugins()
    if _dry_run.get():
        raise Chosen(call)
    if backend := forced_for(call):
        if reason := why_unable(backend, call):
            raise BackendDeclinedError(f"backend {backend.name!r} declines this call: {reason}")
        return backend
    kind, chosen = kind_of(call), _chosen
    if kind and isinstance(call, AttentionCall) and (offsets := bounds(call.cu_seqlens)):
        kind, chosen = (kind, _changes), offsets.choices
    return chosen.get(kind) or _choose_anew(call, kind, chosen)


def note_own_kernel(name: str) -> None:
    """For a kernel that every other backend would have to compose, so that there is nothing to choose."""
    if _dry_run.get():
        raise Chosen(name)


def _choose_anew(call: Call, kind: Hashable, chosen: dict[Hashable, Backend]) -> Backend:
    is_steady = kind is not None
    for backend in _backends.values():
        is_steady = is_steady and not backend.is_external
        if why_not_default(backend, call) is None:
            if is_steady and not devices.is_capturing(call.device):  # where Triton has had no chance to be checked
                if len(chosen) >= _MAX_KINDS:
                    chosen.clear()
                chosen[kind] = backend
            return backend
    raise AssertionError("the reference backend takes every call")


def forget_choices(unavailable: str | None = None) -> None:
    """After anything that may change one. The backend named `unavailable` is asked again whether it is."""
    global _changes
    _changes += 1
    _unavailable.pop(unavailable or "", None)
    _chosen.clear()


class BackendDeclinedError(RuntimeError):
    """A forced backend cannot run a call."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force backend `name` for the kernels that it has, in this thread or task; the rest use the default.

    A call that it declines raises `RuntimeError` with the reason. The choice is made inside the op, so
    compiled code follows it with no recompile. Enter it around a compiled function, not inside one.
    """
    token = _forced.set(find(name).name)
    try:
        # Autograd's device threads cannot see a context variable, so backward stays on this thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _forced.reset(token)


def forcing(name: str | None) -> AbstractContextManager[None]:
    return use_backend(name) if name else nullcontext()


@contextmanager
def dry_run() -> Iterator[None]:
    """Make the first kernel call raise `Chosen` instead of running."""
    token = _dry_run.set(True)
    try:
        yield
    finally:
        _dry_run.reset(token)
