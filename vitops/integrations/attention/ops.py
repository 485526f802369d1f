"""The ops by which a compiled graph chooses at run time how to attend. Their backward pass repeats the forward one.

Their kernels are the files beside this one, which are imported at first use since they bring in Dynamo.
"""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from vitops.meta import masked as meta
from vitops.meta.attention import attention_gradients
from vitops.meta.checks import check_alike, check_shape
from vitops.ops.autograd import Derivative
from vitops.ops.library import define

_kernel = cache(resolve_name)


def _define(name: str, options: str, kernel: str, check: Callable[..., None], output: Callable[..., Tensor]) -> Any:
    """The op takes q, k and v, and then `options`, which get no gradient. `kernel` is "module:function"."""

    def forward(*arguments: Any) -> Tensor:
        check(*arguments)
        return _kernel(kernel)(*arguments)  # type: ignore[no-any-return]

    def fake(*arguments: Any) -> Tensor:
        check(*arguments)
        return output(*arguments)

    def fake_backward(grad_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        out = fake(*arguments)
        check_alike("grad_out", grad_out, "q", out)
        check_shape("grad_out", grad_out, out.shape)
        return attention_gradients(*arguments[:3])

    def backward(grad_out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        blanks = fake_backward(grad_out, *arguments)
        # The dispatcher turns autograd off around a kernel, and leaving `inference_mode` turns it on again.
        with torch.inference_mode(False), torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in arguments[:3]]
            out = _kernel(kernel)(*inputs, *arguments[3:])
            if not out.requires_grad:  # No query saw a key.
                return tuple(each.zero_() for each in blanks)
            return tuple(each.contiguous() for each in torch.autograd.grad(out, inputs, grad_out))

    arguments = f"Tensor q, Tensor k, Tensor v, {options}"
    backward_op = define(
        f"{name}_backward(Tensor grad_out, {arguments}) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)",
        run=backward,
        fake=fake_backward,
    )
    return define(f"{name}({arguments}) -> Tensor", run=forward, fake=fake, derivative=Derivative(_save, backward_op))


def _save(arguments: dict[str, Any], out: Tensor, wanted: set[str]) -> dict[str, Any]:
    if "mask" in wanted:
        raise NotImplementedError("mask gets no gradient, and this one requires one: detach it")
    return arguments


masked_attention = _define(
    "masked_attention",
    "Tensor? mask=None, bool is_causal=False, float? scale=None, float? softcap=None",
    f"{__package__}.graph:run",
    meta.check_masked,
    meta.masked_output,
)
segment_attention = _define(
    "segment_attention",
    "Tensor cu_seqlens, Tensor? cu_seqlens_k=None, float? scale=None, bool causal=False, SymInt batch=1",
    f"{__package__}.segments:by_runs",
    meta.check_segments,
    lambda q, k, v, *rest: q.new_empty(*q.shape[:2], v.shape[2]),
)
