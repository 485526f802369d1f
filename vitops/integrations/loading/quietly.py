"""Serves a model whose owner did not ask for it: wholly or not at all, and with no error or warning."""

import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from vitops.integrations import overrides

if TYPE_CHECKING:
    from vitops.integrations.records import Record


class Outcome(NamedTuple):
    """It holds no module, since the model may be freed long before anyone reads this."""

    title: str
    why_not: str | None  # None if the model was served
    records: dict[str, "Record"]  # by each encoder's or decoder's path
    int8: str | None = None  # what came of it, if it was asked for


# `vitops run` puts a function here, which is told of each model.
listeners: list[Callable[[Outcome], None]] = []

# The filters of warnings and the random state, which a tower's proof saves and restores, belong to the whole process.
_lock = threading.RLock()


def serve(model: nn.Module, name: str, *, compile: bool, int8: bool) -> None:
    # These bring in Dynamo, which reads its variables from the environment as it is imported.
    from vitops.integrations import serving
    from vitops.integrations.notices import first_line
    from vitops.integrations.records import Record, set_quiet
    from vitops.integrations.transformers.interface.selecting import restore_all

    why_not = None
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "vitops")
        try:
            serving.serve(model, {} if compile else None)
        except serving.NothingToServeError as error:
            why_not = str(error)
        except Exception as error:
            restore_all(model)
            why_not = f"patching it failed ({first_line(error)})"
        set_quiet(model, True)
        in_int8 = _quantize(model) if int8 and not why_not else None
        records = {path: found for path, each in model.named_modules() if (found := overrides.kept(each, Record))}
        kind = type(model).__name__
        for listener in listeners:
            listener(Outcome(f"{name} ({kind})" if name else kind, why_not, records, in_int8))


def _quantize(model: nn.Module) -> str:
    """Returns what came of it."""
    from vitops.integrations.int8.quantizing import quantize
    from vitops.integrations.int8_weight import is_int8
    from vitops.integrations.notices import first_line

    try:
        quantize(model, None, None, decoders=True)
    except Exception as error:
        return f"no layer in int8 ({first_line(error)})"
    return f"{sum(map(is_int8, model.modules()))} linear layers in int8"
