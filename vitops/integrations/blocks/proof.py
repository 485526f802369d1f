"""The proof that a block's result on one segment is its own: a copy with random weights gives the same both ways.

A proof covers the calls that the block made in it, its *trace*, up to its count of tokens, and no more.
"""

import copy
from collections.abc import Callable, Hashable
from itertools import accumulate, cycle, takewhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitops._internals.torch import hooks_of, pytree
from vitops.integrations import overrides
from vitops.integrations.arguments import Arguments, first_tensor
from vitops.integrations.attention import call, choice
from vitops.integrations.blocks.one_segment import Cut, Form, Name, hides_nothing, with_arguments
from vitops.integrations.blocks.side_effects import RandomState, SharedState, held_by
from vitops.integrations.notices import first_line
from vitops.integrations.watching import current_checkpoint
from vitops.ops.autocast import active_dtype

Trace = tuple[Hashable, ...]

_LENGTHS = (1, 5, 2, 17, 3, 40)
# Noise repeats after this many values, since to draw a block's weights would take longer than its pass.
_PERIOD = 65537
# Our linear layers call these to choose a product, and the copy has stock's.
_UNTRACED = ("__get__", "numel")
_MOVE_IT = "do that outside the block"
_NO_SDPA = "it does not attend by SDPA: call F.scaled_dot_product_attention"


class Failure(NamedTuple):
    cause: str
    loops: bool  # The block makes more calls for more segments, so no graph can hold it.


def step_of(func: Any, args: tuple[Any, ...], kwargs: Arguments | None) -> Hashable:
    """A call as it stands in a trace, or None. Its numbers count, since a gate of 0 would hide what it multiplies."""
    if func is F.linear or getattr(func, "__name__", "") in _UNTRACED:
        return None
    given = (*args, *kwargs.values()) if kwargs else args
    return func, *[x if type(x) is float else x != 0 for x in given if type(x) in (float, int, bool)]


class CheckedCut(Cut):
    """Outside a graph, where each call of SDPA can be looked at first."""

    def __init__(self, offsets: Tensor, tokens: int) -> None:
        super().__init__(offsets, tokens)
        self._context = current_checkpoint()[0], torch.is_grad_enabled()

    def why_not(self, args: tuple[Any, ...], kwargs: Arguments) -> str | None:
        if (sdpa := call.parsed(args, kwargs)) is None or not sdpa.has_plain_scale():
            return "it gives SDPA an argument that vitops does not take: leave that out"
        if sdpa.dropout_p:
            return call.NO_DROPOUT
        operands, mask = (sdpa.query, sdpa.key, sdpa.value), sdpa.attn_mask
        is_whole = all(type(x) is Tensor and x.dim() > 2 and x.shape[-2] == self.tokens for x in operands)
        is_alike = is_whole and len({x.shape[:-3] for x in operands}) == 1
        if not is_alike or not choice.are_heads(*(x.flatten(0, -3)[None] for x in operands), sdpa.enable_gqa):  # type: ignore[call-arg, arg-type]
            return (
                "a call of SDPA is not over the heads and tokens of one whole segment: keep such calls in another block"
            )
        if mask is not None and (mask.requires_grad or not hides_nothing(mask)):
            return "its mask is a bias, or hides tokens within a segment: for a causal one, pass is_causal instead"
        if (current_checkpoint()[0], torch.is_grad_enabled()) != self._context:
            return "it checkpoints its attention, or turns gradients off for it: do that to the whole block"
        return call.SDPA_IS_WANTED if choice.is_sdpa_wanted() else None


def _exactly(sdpa: call.Sdpa) -> Tensor:
    """SDPA in a wider dtype. Rounded back, its bits are the same however the tokens were cut."""
    wide = torch.float64 if sdpa.query.is_cpu else torch.float32
    # With four dimensions SDPA stores no scores.
    given = [x if x is None else x[(None,) * (4 - x.dim())] for x in sdpa[:4]]
    given = [x.to(wide) if x is not None and x.is_floating_point() else x for x in given]
    with torch.autocast(sdpa.query.device.type, enabled=False):
        out = call.SDPA(*given, sdpa.dropout_p, sdpa.is_causal, **sdpa.keywords())
    return out.flatten(0, out.dim() - sdpa.query.dim()).to(active_dtype(sdpa.query))


class _AsItIs(TorchFunctionMode):
    def __init__(self) -> None:
        self.steps = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps += step_of(func, args, kwargs) is not None
        sdpa = call.parsed(args, kwargs or {}) if func is call.SDPA else None
        return sdpa.cast().with_its_strides(_exactly(sdpa)) if sdpa else func(*args, **(kwargs or {}))


class _OnOneSegment(CheckedCut):
    def __init__(self, offsets: Tensor, tokens: int) -> None:
        super().__init__(offsets, tokens)
        self.trace: list[Hashable] = []
        self.cause: str | None = None
        self.has_attended = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.trace += filter(None, [step_of(func, args, kwargs)])
        if func is call.SDPA:
            self.cause, self.has_attended = self.cause or self.why_not(args, kwargs or {}), True
        if func is not call.SDPA or self.cause:
            return func(*args, **(kwargs or {}))
        sdpa = call.Sdpa(*args, **(kwargs or {}))
        pieces = zip(*(x.split(self.offsets.diff().tolist(), -2) for x in sdpa[:3]), strict=True)
        calls = (sdpa._replace(query=q, key=k, value=v, attn_mask=None) for q, k, v in pieces)
        return sdpa.cast().with_its_strides(torch.cat(list(map(_exactly, calls)), -2))


def shrunk(args: tuple[Any, ...], kwargs: Arguments, tokens: int) -> tuple[tuple[Any, ...], Arguments]:
    """The call on a few of its tokens, if every size that equals their count does count them."""
    count = min(tokens, sum(_LENGTHS) + 1)

    def few(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x[tuple(slice(count if size == tokens else None) for size in x.shape)]
        return count if type(x) is int and x == tokens else x

    with torch.no_grad():
        return pytree.get().tree_map(few, (args, kwargs))  # type: ignore[no-any-return]


def prove(block: nn.Module, args: tuple[Any, ...], kwargs: Arguments, forms: dict[Name, Form]) -> Trace | Failure:
    """The trace of a call like this one, with uneven segments in place of those in `forms`. It runs on copies."""
    x: Any = first_tensor(args, kwargs)
    tokens, at_first, shared = x.shape[:-1].numel(), RandomState(x), SharedState(block)
    offsets = [0, *takewhile(lambda end: end < tokens, accumulate(cycle(_LENGTHS))), tokens]

    def run(mode: TorchFunctionMode, cuts: list[int]) -> tuple[Tensor, list[Any], bool]:
        """The input, the outputs and the random state, and whether the block wrote to nothing."""
        at_first.restore()
        noisy = copy.deepcopy(_noise_in((args, kwargs)))
        given = with_arguments(noisy[0], noisy[1], {name: form.of(cuts) for name, form in forms.items()})
        first: Any = first_tensor(*given)
        first.requires_grad_(torch.is_grad_enabled() and first.is_floating_point())
        held = held_by(twin, given, *shared.values())
        values = [(each, each.clone()) for each in held if type(each) is Tensor]
        with mode:
            outputs = pytree.get().tree_leaves(type(twin).forward(twin, *given[0], **given[1]))
        is_same = list(map(id, held_by(twin, given, *shared.values()))) == list(map(id, held))
        return first, outputs + RandomState(x).as_leaves(), is_same and all(torch.equal(*pair) for pair in values)

    # A checkpoint around the block must not count what the copy saves.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        as_it_is, on_one_segment = _AsItIs(), _OnOneSegment(torch.tensor(offsets, device="cpu"), tokens)
        try:
            twin = _twin_of(block)
            expected = run(as_it_is, offsets)[:2]  # This may fill a cache of the block's, which is no harm.
            first, outputs, wrote_nothing = run(on_one_segment, [0, tokens])
            cause = on_one_segment.cause if on_one_segment.has_attended else _NO_SDPA
            if not cause and not _agree(_with_gradient(first, outputs), _with_gradient(*expected)):
                cause = f"it uses its offsets for more than attention, such as a mean over each image: {_MOVE_IT}"
            if not cause and not wrote_nothing:
                cause = f"it writes to its arguments, its attributes or a global: {_MOVE_IT}"
        except Exception as error:
            fails = f"a copy of it fails on segments of other lengths ({first_line(error)}): let it take any"
            return Failure(on_one_segment.cause or fails, True)
        finally:
            at_first.restore()
            shared.restore()
    return Failure(cause, as_it_is.steps > len(on_one_segment.trace)) if cause else tuple(on_one_segment.trace)


def _with_gradient(x: Tensor, outputs: list[Any]) -> list[Any]:
    ends = [each for each in _tensors(outputs) if x.requires_grad and each.requires_grad]
    return [*outputs, *(torch.autograd.grad(ends, x, _noise_in(ends), allow_unused=True) if ends else ())]


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in pytree.get().tree_leaves(value) if isinstance(each, Tensor)]


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    values = torch.randn(min(like.numel(), _PERIOD), generator=generator, device="cpu").to(like.device, like.dtype)
    return values.repeat(-(-like.numel() // _PERIOD))[: like.numel()].view(like.shape)


def _noise_in(value: Any) -> Any:
    """The same noise each time in place of all floats, since zeros could hide a difference."""
    generator = torch.Generator().manual_seed(0)
    return pytree.get().tree_map_only(Tensor, lambda x: _noise(x, generator) if x.is_floating_point() else x, value)


def _twin_of(block: nn.Module) -> nn.Module:
    generator = torch.Generator().manual_seed(1)
    stand_ins: dict[int, Any] = {id(hook): hook for hook in hooks_of(*block.modules())}
    for x in (*block.parameters(), *(each for each in block.buffers() if not each.any())):
        if type(x) not in (Tensor, nn.Parameter) or not x.is_floating_point() or x.element_size() == 1:
            stand_ins[id(x)] = x if isinstance(x, nn.Parameter) else x.clone()
            continue
        noise = _noise(x, generator)
        noise = noise * max(x.shape[1:].numel(), 1) ** -0.5 if x.squeeze().dim() > 1 else 0.25 + noise.abs() / 2
        stand_ins[id(x)] = nn.Parameter(noise, False) if isinstance(x, nn.Parameter) else noise
    return overrides.stock_copy(block, stand_ins)  # type: ignore[no-any-return]


def _agree(found: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(_agree, found, expected))
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        return type(found) is type(expected) and bool(found == expected)
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = max(torch.finfo(active_dtype(expected)).eps / 8, 1e-5)
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
