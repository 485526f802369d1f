"""Serves a model whose owner did not ask for it: wholly or not at all, and with no error or warning."""

import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from vitops.integrations import overrides

if TYPE_CHECKING:
    from vitops.integrations.notices import Notices


class Outcome(NamedTuple):
    model: nn.Module
    name: str
    why_not: str | None  # This is None if the model was served.
    notices: list["Notices"]


# `vitops run` puts a function here, which is told of each model.
listeners: list[Callable[[Outcome], None]] = []

# The filters of warnings and the random state, which a tower's proof saves and restores, belong to the whole process.
_lock = threading.RLock()


def serve(model: nn.Module, name: str, *, compile: bool) -> None:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "vitops")
        before = [(module, type(module), dict(vars(module))) for module in model.modules()]
        try:
            outcome = Outcome(model, name, None, _serve(model, compile))
        except Exception as error:
            for module, kind, attributes in before:
                module.__class__ = kind
                vars(module).clear()
                vars(module).update(attributes)
            outcome = Outcome(model, name, _cause(error), [])
        for listener in listeners:
            listener(outcome)


def _serve(model: nn.Module, compile: bool) -> list["Notices"]:
    # These bring in Dynamo, which reads its variables from the environment as it is imported.
    from vitops.integrations import serving
    from vitops.integrations.transformers.interface.selecting import selection_of

    serving.serve(model, {} if compile else None)
    holders = [each for module in model.modules() for each in (overrides.state_of(module), selection_of(module))]
    found = list(dict.fromkeys(filter(None, (getattr(each, "notices", None) for each in holders))))
    for notices in found:
        notices.is_quiet = True
    return found


def _cause(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0]
    if type(error) is ValueError and " holds " in message:
        return message.partition(", which is left alone")[0]  # The rest is advice for someone who can edit the code.
    return f"patching it failed ({type(error).__name__}: {message})"
