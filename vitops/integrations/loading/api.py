"""The public functions that serve models as they are loaded."""

from functools import partial

from vitops.integrations.loading import loaders, quietly


def enable(compile: bool = False, int8: bool = False) -> None:
    """`patch`, or with `compile=True` `compile`, each model that this process loads from now on.

    That is each model from transformers' `from_pretrained` or timm's `create_model`, whoever calls them. It imports
    neither library. A model that vitops cannot serve runs as it is. Nothing is printed, and `describe` tells what was
    done to a model. With `int8=True` each also gets `quantize(decoders=True)`, which changes its answers. A second call
    only sets the options anew.
    """
    for name, value in (("compile", compile), ("int8", int8)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    loaders.watch(partial(quietly.serve, compile=compile, int8=int8))


def disable() -> None:
    """Undo `enable`. Models that are loaded already stay as they are, and `unpatch` restores one."""
    loaders.stop()
