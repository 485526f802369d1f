"""Lets transformers save and load int8 models, from the moment that the program imports it."""

import warnings
from types import ModuleType

from vitops.integrations import int8_weight  # noqa: F401  It lets `torch.load` read int8 weights.
from vitops.integrations.imports import ImportWatch


def _register(modeling: ModuleType) -> None:
    try:
        from vitops.integrations.int8 import checkpoint

        checkpoint.register(modeling.PreTrainedModel)
    except (ImportError, AttributeError) as error:  # Neither library's import may fail for this.
        warnings.warn(f"vitops: this release of transformers cannot save or load int8 models ({error})", stacklevel=1)


ImportWatch({"transformers.modeling_utils": _register}).start()
