"""Finds rotary tables that are twice as wide as ours, as transformers' are.

Their shape gives them away only if they are wider than the head. In a model that rotates half of each head or less
they fit, and would turn the wrong channels.
"""

import torch
from torch import Tensor, nn

from vitops._internals.torch import in_func_transform
from vitops.meta.checks import has_values

_in_func_transform = in_func_transform.or_else(bool)
_HALVES_BY_REMEDY = {
    "`cos.chunk(2, dim=-1)[0]`": lambda table: table.chunk(2, dim=-1),
    "`cos[..., ::2]` with interleaved=True": lambda table: (table[..., ::2], table[..., 1::2]),
}


def refuse(op_name: str, cos: Tensor, sin: Tensor) -> None:
    """For the wrappers, once the op has checked the shapes. It never waits for a device, and leaves graphs alone."""
    if torch.compiler.is_dynamo_compiling() or not sin.is_cpu or not (_is_readable(cos) and _is_readable(sin)):
        return
    if sin.shape[-1] % 2 or sin.numel() == 0:
        return
    # One row is enough to clear nearly all tables, at a cost that does not grow with the tokens.
    last = sin[(-1,) * (sin.dim() - 1)].tolist()
    if last[: len(last) // 2] != last[len(last) // 2 :] and last[::2] != last[1::2]:
        return
    rows = [table.detach().flatten(0, -2) for table in (cos, sin)]
    if all(torch.equal(each[1:], each[:-1]) for each in rows):  # One position can repeat by chance.
        return
    for remedy, halves in _HALVES_BY_REMEDY.items():
        if all(torch.equal(*halves(each)) for each in rows):
            raise ValueError(
                f"cos and sin hold one column for each pair of channels, but these repeat themselves, as transformers' "
                f"full-width tables do: pass {remedy}, and likewise sin. If you mean them as they are, as when every "
                f"position lies on a diagonal, call "
                f"torch.ops.vitops.{op_name}"
            )


def _is_readable(table: Tensor) -> bool:
    is_plain = type(table) in (Tensor, nn.Parameter) and not _in_func_transform() and not torch.jit.is_tracing()
    return is_plain and has_values(table)
