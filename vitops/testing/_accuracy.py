"""The contract's accuracy rule, which holds an error against that of PyTorch's own path."""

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
# Over fewer values than this, a ratio of two errors is mostly chance.
_FEW_VALUES = 1000


def assert_accurate(name: str, result: Tensor, exact: Tensor, pytorch: Tensor, known_error: float = 0) -> None:
    """Hold the largest error and the root-mean-square error of `result` to twice those of `pytorch`.

    Both may be four times for a result of under 1,000 values. So may the largest for a gradient, which has "grad"
    in its name: that is a ratio of two noisy maxima. PyTorch's error counts as at least `known_error`.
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
    whole, is_small = (result, exact), result.numel() < _FEW_VALUES
    is_all_finite = bool(finite.all())  # a mask takes longer to apply than the errors take to measure
    result, exact, pytorch = (x.flatten() if is_all_finite else x[finite] for x in (result, exact, pytorch))
    if not result.isfinite().all():
        raise AssertionError(
            f"{name} has {int((~result.isfinite()).sum())} values that are NaN or infinite{_worst(*whole)}"
        )
    if result.numel() == 0:
        return
    # lse is a logarithm: one rounding of the sum moves it by that much, however near zero it is.
    magnitude = exact.abs().clamp(min=1) if name == "lse" else exact
    for measure, size in (("largest", _largest), ("root-mean-square", _root_mean_square)):
        factor = 4 if is_small or (size is _largest and "grad" in name) else 2
        floor = rounding * (size(magnitude) if _largest(exact) > 1e-9 else _CANCELLATION_ROUNDINGS)
        error, theirs = size(result - exact), max(size((pytorch - exact).nan_to_num(0, 0, 0)), floor, known_error)
        if error > factor * theirs:
            times = "twice" if factor == 2 else "four times"
            raise AssertionError(
                f"{name}: {measure} error {error:.3g} is over {times} PyTorch's, {theirs:.3g}" + _worst(*whole)
            )


def _worst(result: Tensor, exact: Tensor) -> str:
    errors = (result - exact).abs().nan_to_num(torch.inf).where(exact.isfinite(), 0)
    at = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape))) if errors.dim() else ()
    return f"\nat {list(at)} of {list(result.shape)} it is {result[at]:.6g}, and should be {exact[at]:.6g}"


def _largest(x: Tensor) -> float:
    return x.abs().max().item()


def _root_mean_square(x: Tensor) -> float:
    return x.square().mean().sqrt().item()
