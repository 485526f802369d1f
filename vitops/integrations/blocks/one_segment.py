"""A packed block's own code, handed one segment of all its tokens. Its calls of SDPA are cut by the real offsets.

With one segment the code has no loop left to break a graph. `proof.py` checks that the result is still the block's.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitops._internals.torch import assume
from vitops.integrations.arguments import Arguments
from vitops.integrations.attention import call
from vitops.integrations.attention.segments import segment_attention
from vitops.kernels.known_offsets import home_of_offsets, known_offsets

Name = int | str  # an argument's position or keyword

MIN_TOKENS = 8  # With fewer, a proof shows little, and a vector with a value for each token may look like offsets.


class Form(NamedTuple):
    """How a block is given its segments: as offsets or lengths, in a list, a tuple or a tensor."""

    is_lengths: bool
    is_tuple: bool
    dtype: torch.dtype | None
    device: torch.device | None

    def of(self, offsets: list[int]) -> Any:
        values = [end - start for start, end in pairwise(offsets)] if self.is_lengths else list(offsets)
        if self.dtype is None:
            return tuple(values) if self.is_tuple else values
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def whole(self, tokens: int) -> Any:
        if self.dtype is None:
            values = [tokens] if self.is_lengths else [0, tokens]
            return tuple(values) if self.is_tuple else values
        return torch.arange(int(self.is_lengths), 2, dtype=self.dtype, device=self.device) * tokens


def by_name(args: tuple[Any, ...], kwargs: Arguments) -> dict[Name, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


def possible_offsets(args: tuple[Any, ...], kwargs: Arguments, tokens: int) -> tuple[Name, ...]:
    """The arguments that are vectors of integers, less those with one for each token. No tensor is read."""
    return tuple(
        name
        for name, x in by_name(args, kwargs).items()
        if (type(x) is Tensor and x.dim() == 1 and x.dtype in (torch.int32, torch.int64))
        or (type(x) in (list, tuple) and x and type(x[0]) is int)
        if len(x) != tokens or tokens < MIN_TOKENS
    )


def cuts_among(arguments: dict[Name, Any], tokens: int) -> dict[tuple[int, ...], dict[Name, Form]]:
    """Each list of offsets that some of these arguments spell, with the form of each one that does."""
    found: dict[tuple[int, ...], dict[Name, Form]] = {}
    for name, x in arguments.items():
        values = x.tolist() if isinstance(x, Tensor) else list(x)
        if values and all(type(each) is int for each in values):
            offsets = [0, *accumulate(values)] if values[0] else values
            if offsets[-1] == tokens and offsets == sorted(offsets):
                place = (x.dtype, x.device) if isinstance(x, Tensor) else (None, None)
                found.setdefault(tuple(offsets), {})[name] = Form(values[0] != 0, type(x) is tuple, *place)
    return found


def with_arguments(args: tuple[Any, ...], kwargs: Arguments, new: dict[Name, Any]) -> tuple[tuple[Any, ...], Arguments]:
    return tuple(new.get(index, x) for index, x in enumerate(args)), {
        name: new.get(name, x) for name, x in kwargs.items()
    }


def for_our_op(offsets: list[int], device: torch.device) -> Tensor:
    return known_offsets(offsets, home_of_offsets(device))


class Cut(TorchFunctionMode):
    """Each call of SDPA attends within the real segments. Any mask that it is given must hide nothing."""

    def __init__(self, offsets: Tensor, tokens: int) -> None:
        self.offsets, self.tokens = offsets, tokens
        self.masks: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # Under a mode, Dynamo in torch 2.11 cannot trace the method's call of `super()`.
            func = torch.unflatten
        if func is not call.SDPA:
            return func(*args, **(kwargs or {}))
        sdpa = call.Sdpa(*args, **(kwargs or {}))
        for x in (sdpa.query, sdpa.key, sdpa.value):
            assume(x.shape[-2] == self.tokens)  # The block has sliced it by values that a trace cannot see.
        if sdpa.attn_mask is not None:
            self.masks.append(sdpa.attn_mask)
        return self.attend(sdpa)

    def attend(self, sdpa: call.Sdpa) -> Tensor:
        def on_our_op(*operands: Tensor) -> Tensor:
            q, k, v = [x.flatten(0, -3).transpose(0, 1) for x in operands]
            out = segment_attention(q, k, v, self.offsets, None, sdpa.scale, sdpa.is_causal)
            return out.transpose(0, 1).unflatten(0, operands[0].shape[:-2])

        def stepwise(*operands: Tensor) -> Tensor:
            pieces = zip(*(x.split(self.offsets.diff().tolist(), -2) for x in operands), strict=True)
            return torch.cat([call.SDPA(*each, None, 0.0, sdpa.is_causal, **sdpa.keywords()) for each in pieces], -2)

        return sdpa.cast().result(on_our_op, stepwise)


def hides_nothing(mask: Tensor) -> Tensor:
    return mask.all() if mask.dtype == torch.bool else (mask == 0).all()


def in_a_graph(
    block: Any, /, *args: Any, _offsets: Tensor, _first: Name, _checks_masks: bool, **kwargs: Any
) -> tuple[Any, Tensor | None]:
    """The block's output, and whether it is right if that depends on a mask. A `Form` stands for each list of cuts."""
    x = args[_first] if isinstance(_first, int) else kwargs[_first]
    tokens = x.numel() // x.shape[-1]
    given = [each.whole(tokens) if isinstance(each, Form) else each for each in args]
    keywords = {name: each.whole(tokens) if isinstance(each, Form) else each for name, each in kwargs.items()}
    cut = Cut(_offsets, tokens)
    with cut:
        out = type(block).forward(block, *given, **keywords)
    return out, torch.stack([hides_nothing(each) for each in cut.masks]).all() if cut.masks and _checks_masks else None
