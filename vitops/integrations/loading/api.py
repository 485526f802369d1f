"""The public functions that serve models as they are loaded."""

from functools import partial

from vitops.integrations.loading import loaders, quietly


def enable(compile: bool = False) -> None:
    """`patch`, or with `compile=True` `compile`, each model that this process loads from now on.

    That is each model from transformers' `from_pretrained` or timm's `create_model`, whoever calls them. It imports
    neither library. A model that vitops cannot serve runs as it is. Nothing is printed, and `describe` tells what was
    done to a model. A second call only sets `compile` anew.
    """
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, got {type(compile).__name__}")
    loaders.watch(partial(quietly.serve, compile=compile))


def disable() -> None:
    """Undo `enable`. Models that are loaded already stay as they are, and `unpatch` restores one."""
    loaders.stop()
