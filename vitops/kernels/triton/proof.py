"""A small pack against SDPA, before the kernels serve a kind of call on a GPU.

They are compiled on the user's machine, by a compiler and for a chip that we may never have met. Where a call changes
its scores, `reference` stands in for SDPA.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from vitops._internals.torch import SDPA
from vitops.kernels import devices, reference
from vitops.kernels.calls import (
    AttentionBackwardCall,
    AttentionCall,
    Call,
    RotaryAttentionCall,
    RotaryCall,
    features_of,
    tables_of,
)

# For both forward kernels, with blocks that are seen whole and blocks on an edge.
_LENGTHS = (24, 0, 64, 150, 7)
# A whole patch spans several rows of its grid, which is 256 keys of SAM's.
_GRID_LENGTHS = (24, 0, 64, 600, 7)
# Relative, in the 2-norm: several times bfloat16's rounding, and far below what a wrong kernel gives.
_TOLERANCE = 0.02
_SOFTCAP = 2.0  # It is low enough to change most scores.

_proved: set[Hashable] = set()
failures: dict[torch.device, str] = {}


def _kind(call: Call) -> Hashable:
    """What the kernels are compiled for. So the proof mostly compiles only what the call will need."""
    tables = (
        (call.cos.shape[-1], call.cos.dtype, call.interleaved)
        if isinstance(call, RotaryCall | RotaryAttentionCall)
        else ()
    )
    sizes = (call.xs[0].shape[-1], call.inverse) if isinstance(call, RotaryCall) else (call.q.shape[2], call.v.shape[2])
    grid = () if isinstance(call, RotaryCall) else _grid(call)
    return type(call).__name__, call.device, call.dtype, sizes, tables, features_of(call), grid


def _grid(call: AttentionCall) -> tuple[int, ...]:
    """The call's own sides, which decide the shape of a patch. With one key, though, every gradient of a score is 0."""
    return tuple(min(max(table.shape[2], 2), 256) for table in tables_of(call))


def why_failed(call: Call, kernel: Callable[[Any], Sequence[Tensor]]) -> str | None:
    """After one failure on a device, no kernel is trusted there. A capture allows no check, so none is made."""
    if call.device not in failures and _kind(call) not in _proved and not devices.is_capturing(call.device):
        try:
            with torch.no_grad(), torch.autocast(call.device.type, enabled=False):
                _check(call, kernel)
            _proved.add(_kind(call))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler, the loader and the driver each have errors of their own
            cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            failures[call.device] = f"failed its check against SDPA on {call.device} ({cause})"
            warnings.warn(f"vitops: the triton backend {failures[call.device]}, so others serve", stacklevel=1)
    return failures.get(call.device)


def _check(like: Call, kernel: Callable[[Any], Sequence[Tensor]]) -> None:
    sample, expected = _rotary_sample(like) if isinstance(like, RotaryCall) else _attention_sample(like)
    for result, right in zip(_with_tables_joined(kernel(sample)), _with_tables_joined(expected), strict=True):
        error = ((result.cpu().double() - right).norm() / right.norm()).item()
        if not error <= _TOLERANCE:
            raise ValueError(f"a result is off by {error:.2g} of its size")


def _with_tables_joined(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where all keys lie in one row of a grid, that table's gradient is 0 and has no size to judge an error by."""
    return [*results[:3], torch.cat(list(results[3:]), 2)] if len(results) > 3 else results


def _noise(like: Tensor, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like) for shape in shapes]


def _tables(like: Tensor, *rows: int) -> tuple[Tensor, Tensor]:
    (angles,) = _noise(like, (*rows, like.shape[-1]))
    return angles.cos(), angles.sin()


def _exact(x: Tensor) -> Tensor:
    return x.cpu().double()


def _rotary_sample(like: RotaryCall) -> tuple[RotaryCall, Sequence[Tensor]]:
    size, options = like.xs[0].shape[-1], (like.interleaved, like.inverse)
    xs, tables = _noise(like.xs[0], (1, 37, 2, size), (1, 37, 1, size)), _tables(like.cos, 1, 37)
    exact = RotaryCall(tuple(map(_exact, xs)), *map(_exact, tables), *options)  # type: ignore[call-arg, arg-type]
    return RotaryCall(tuple(xs), *tables, *options), reference.rotary(exact)


def _changes(like: AttentionCall, tokens: int) -> dict[str, Any]:
    """The options for the scores that `like` has, with values for the sample."""
    changes: dict[str, Any] = {} if like.softcap is None else {"softcap": _SOFTCAP}
    if like.alibi_slopes is not None:
        changes["alibi_slopes"] = _noise(like.alibi_slopes, (len(_LENGTHS), 2))[0].abs() / 8
    if grid := _grid(like):
        changes["row_bias"], changes["column_bias"] = _noise(like.q, *[(tokens, 2, side) for side in grid])
    return changes


def _attention_sample(like: AttentionCall) -> tuple[AttentionCall, Sequence[Tensor]]:
    lengths = [min(length, prod(grid)) for length in _GRID_LENGTHS] if (grid := _grid(like)) else _LENGTHS
    size, v_size, tokens = like.q.shape[2], like.v.shape[2], sum(lengths)
    q, k, v, grad_out = _noise(like.q, *[(tokens, 2, each) for each in (size, size, v_size, v_size)])
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=like.device)
    fields, changes = (q, k, v, offsets, offsets, None, size**-0.5, (-1, -1)), _changes(like, tokens)
    exact_q, exact_k, exact_v = map(_exact, (q, k, v))
    sample = AttentionCall(*fields, **changes)
    if isinstance(like, RotaryAttentionCall):
        cos, sin = _tables(like.cos, tokens)
        turn = RotaryCall((exact_q[None], exact_k[None]), _exact(cos)[None], _exact(sin)[None], like.interleaved, False)
        exact_q, exact_k = (x[0] for x in reference.rotary(turn))
        sample = RotaryAttentionCall(*fields, cos, sin, like.interleaved, **changes)
    exact_fields = exact_q, exact_k, exact_v, offsets.cpu(), offsets.cpu(), *fields[5:]
    exact_changes: dict[str, Any] = {name: _exact(x) if isinstance(x, Tensor) else x for name, x in changes.items()}
    if changes:
        out, lse = reference.attention(AttentionCall(*exact_fields, **exact_changes))
    else:
        out, lse = _by_sdpa(exact_q, exact_k, exact_v)
    if not isinstance(like, AttentionBackwardCall):
        return sample, (out, lse)
    # Inside an op there is no autograd, so the gradients are the reference's, from SDPA's output.
    exact = AttentionBackwardCall(*exact_fields, out, lse, _exact(grad_out), None, **exact_changes)
    sample = AttentionBackwardCall(*fields, out.to(q), lse.to(q.device, torch.float32), grad_out, None, **changes)
    return sample, reference.attention_backward(exact)


def _by_sdpa(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`out` and `lse`."""
    segment = torch.arange(len(_LENGTHS), device="cpu").repeat_interleave(torch.tensor(_LENGTHS, device="cpu"))
    visible = segment[:, None] == segment
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    scores = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(~visible, -torch.inf)
    return SDPA(q, k, v, visible).transpose(0, 1), scores.logsumexp(2)
