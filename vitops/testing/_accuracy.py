"""The contract's accuracy rule: at most twice the error of PyTorch's own path."""

import torch
from torch import Tensor

# PyTorch's error can be tiny by luck, so it counts as at least this, relative to the exact result.
_FLOORS = {
    torch.bfloat16: 2**-8,  # one rounding: the sums behind it are wider
    torch.float16: 2**-11,
    torch.float32: 4 * 2**-24,  # a few roundings: the sums themselves are float32
    torch.float64: 1e-11,  # the exact result is float64 too, summed in another order
}
# Where the exact result is zero by cancellation, such as grad_q with one key, what is left is the
# rounding of terms of order one, summed over a head.
_CANCELLATION_ROUNDINGS = 8


def assert_accurate(name: str, result: Tensor, exact: Tensor, pytorch: Tensor, known_error: float = 0) -> None:
    """Hold the largest error and the root-mean-square error of `result` to twice those of `pytorch`.

    PyTorch's error counts as at least `known_error`.
    """
    if result.shape != pytorch.shape or result.dtype != pytorch.dtype:
        raise AssertionError(
            f"{name} is {result.dtype} {list(result.shape)}, not {pytorch.dtype} {list(pytorch.shape)}"
        )
    rounding = _FLOORS[result.dtype]
    result, exact, pytorch = (x.detach().cpu().double() for x in (result, exact, pytorch))
    finite = exact.isfinite()
    if not torch.equal(result[~finite], exact[~finite]):
        raise AssertionError(f"{name} is not -inf on every row that sees no key")
    result, exact, pytorch = result[finite], exact[finite], pytorch[finite]
    if not result.isfinite().all():
        raise AssertionError(f"{name} has {int((~result.isfinite()).sum())} values that are NaN or infinite")
    if result.numel() == 0:
        return
    for measure, size in (("largest", _largest), ("root-mean-square", _root_mean_square)):
        floor = rounding * (size(exact) if _largest(exact) > 1e-9 else _CANCELLATION_ROUNDINGS)
        error, allowed = size(result - exact), 2 * max(size((pytorch - exact).nan_to_num(0, 0, 0)), floor, known_error)
        if error > allowed:
            raise AssertionError(f"{name}: {measure} error {error:.3g} is over twice PyTorch's, {allowed / 2:.3g}")


def _largest(x: Tensor) -> float:
    return x.abs().max().item()


def _root_mean_square(x: Tensor) -> float:
    return x.square().mean().sqrt().item()
