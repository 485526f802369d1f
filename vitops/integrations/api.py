"""The public functions. Each imports its work at first use, since that brings in Dynamo."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, attention_only: bool = False) -> Model:
    """Route the attention and linear layers of each encoder and decoder in `model` through our ops. Returns `model`.

    It changes this instance alone, in place, and leaves `state_dict` and the outputs as they were. A decoder off a CPU,
    and any part that vitops does not understand, run as they are. If no block attends, it raises `ValueError`.

    With `attention_only`, any model on transformers' attention interface, decoders included, gets our attention
    and nothing else.
    """
    _check_module(model)
    from vitops.integrations import serving

    (serving.select_attention if attention_only else serving.serve)(model)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, `compile` and `split` on `model` and all that it holds, but not `quantize`. Returns `model`."""
    _check_module(model)
    from vitops.integrations.transformers.interface import selecting

    selecting.restore_all(model)
    return model


def compile(tower: Model, **options: Any) -> Model:
    """Patch `tower`, which may be any encoder or hold some, and compile their blocks in place. Returns `tower`.

    The blocks of a stack share a graph, which compiles during the first call. New sizes compile at most twice more,
    and for a listed family never. `options` go to `torch.compile`. A block is compiled whole or, with a warning, not
    at all; with `fullgraph=True`, one that cannot be compiled raises. On a GPU, `mode="reduce-overhead"` and
    `"max-autotune"` have a listed family replay one CUDA graph for each bucket of small sizes.

    With another `backend` the blocks still get our attention. In a model that holds a listed family's tower,
    `fullgraph=True` applies to that tower alone. Decoders are only patched.
    """
    _check_module(tower)
    from vitops.integrations import serving

    serving.serve(tower, options)
    return tower


def quantize(
    model: Model,
    *,
    samples: Iterable[Mapping[str, Any]] | None = None,
    max_error: float | None = None,
    decoders: bool = False,
) -> Model:
    """Make the linear layers in each encoder's blocks int8, in place. Returns `model`.

    It needs no data. With `decoders`, it also takes each stack that may be a decoder, and the output head. `samples`
    are dicts of keywords for `model`: on them each encoder's relative error is measured in float32, for `describe`.
    With `max_error`, a fraction, the layers that cost most stay in float until that error is within it. If this raises,
    the model is as it was.

    The samples run on a copy of the encoder, whose hooks run too. Under a budget, an encoder that no sample reaches
    stays in float. A second call leaves quantised encoders as they are, and `load_state_dict` rounds a float model's
    weights.
    """
    _check_module(model)
    if not isinstance(decoders, bool):
        raise TypeError(f"decoders must be True or False, got {type(decoders).__name__}")
    from vitops.integrations.int8 import quantizing

    quantizing.quantize(model, samples, max_error, decoders)
    return model


def dequantize(model: Model) -> Model:
    """Make each int8 layer a plain `nn.Linear` again, in place, with the rounded weights. Returns `model`.

    An output head that was tied keeps weights of its own, until transformers' `tie_weights` is called.
    """
    _check_module(model)
    from vitops.integrations.int8 import quantizing

    quantizing.dequantize(model)
    return model


def split(model: Model, *, max_patches: int | None = None, group: Any = None) -> Model:
    """Patch each tower in `model`, and have it run in pieces that never see each other. Returns `model`.

    With `max_patches`, pieces of at most that many patches run in turn, so working memory stops growing with the input.
    An image, or a clip that cannot be cut between its frames, runs whole however large it is.

    With `group`, a `torch.distributed` process group, its ranks share the work. Each passes the same input and gets the
    whole output. The mean over the ranks of each gradient is the unsplit one, as DDP and FSDP compute it.

    The outputs are those of the whole input. A later call keeps the setting that it does not name, and `unpatch` undoes
    both. A tower that cannot be split raises `ValueError`, before anything changes. It may come before or after
    `compile` and `quantize`. A pickle keeps `max_patches` and loses the group. Across ranks, a weight that is not used
    gets a gradient of zeros, and not None.
    """
    _check_module(model)
    from vitops.integrations.transformers.split import splitting

    splitting.split(model, max_patches, group)
    return model


def export(tower: nn.Module) -> "torch.export.ExportedProgram":
    """Patch `tower`, or the one tower that it holds, and export it.

    The program takes the tower's two inputs, of any size and on its device: `(pixels, grid_thw)`, or for a
    tower of tiles `(pixels, patch_attention_mask)`. It returns a dict of the outputs under their stock names.
    """
    _check_module(tower)
    from vitops.integrations.transformers.export import export_tower

    return export_tower(tower)


def describe(model: nn.Module) -> str:
    """An account of each encoder in `model`: what is patched, compiled or int8, and why any part is not."""
    _check_module(model)
    from vitops.integrations.describe import account_of

    return account_of(model)


def register_attention() -> None:
    """Make `attn_implementation="vitops"` valid for every model on transformers' attention interface.

    A call that our ops cannot express, or that SDPA runs faster, goes as it would have by default. A model that picks
    its attention class from a table, such as GIT or SAM, gets its default class, and a packed tower passes its offsets
    on as it does for flash attention. For those two, this wraps `get_correct_attn_implementation`, `post_init` and
    `set_attn_implementation` of `PreTrainedModel`.
    """
    from vitops.integrations.transformers.interface.registering import register

    register()


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
