"""Whether a call of SDPA should go to our op. The rules read shapes and settings, and add no guard to a trace."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops._internals.torch import in_forward_mode
from vitops.integrations.watching import as_in_the_forward_pass, in_func_transform
from vitops.kernels import devices
from vitops.kernels.choice import registry
from vitops.kernels.cpu import defers, library, products
from vitops.ops.autocast import active_dtype

# Below these, SDPA is done before we have made up for our time in Python. They were measured on one Zen 5 core,
# with AVX-512 and capped at AVX2.
_FEW_QUERIES = 16
UNMASKED, PADDED, PATTERNED = 1 << 22, 1 << 25, 1 << 26  # These count the multiplications in q times k.
FOR_EACH_IRREGULAR_ROW = 1 << 25
# Eager attention with a soft cap falls behind at sizes this many times smaller. In a decoding step it spends its time
# on copies of the keys, and so takes as long as a few queries would.
_EAGER_SLOWNESS, _QUERIES_IN_A_STEP = 4, 4
# These were measured on Zen 4. To read one value of a mask takes as long as so many of SDPA's channels would, and to
# cut a token out and put it back as long as so many keys.
_READING_FLOATS, _READING_BOOLS, _COPYING = 50, 15, 200
_IRREGULAR_SLOWNESS, _OUR_TIME = 1.15, 0.5


def is_sdpa_faster(query: Tensor, key: Tensor, least: int) -> bool:
    """`least` is the size from which this kind of call pays. `use_backend` and `explain` always reach our op."""
    if is_steered():
        return False
    # On a GPU, SDPA runs the very kernels that we would, and to read a mask would wait for the device.
    if not query.is_cpu or is_known(query.shape[-2] < _FEW_QUERIES) or is_known(query.numel() * key.shape[-2] < least):
        return True
    dtype = active_dtype(query)
    return is_known(query.numel() * key.shape[-2] < least_work(dtype)) or not _leads_sdpa(dtype)


def is_stock_faster(query: Tensor, key: Tensor, least: int, softcap: float | None) -> bool:
    """As `is_sdpa_faster`. SDPA has no soft cap, so under one the rival is eager attention, which stores its scores."""
    if softcap is None:
        return is_sdpa_faster(query, key, least)
    if is_steered():
        return False
    if not query.is_cpu:  # To read a mask would wait for the device.
        return least != UNMASKED or not has_fused_kernel(query, but="sdpa")
    rows, heads, queries, size = query.shape
    works = [rows * heads * count * size * key.shape[2] * _EAGER_SLOWNESS for count in (queries, _QUERIES_IN_A_STEP)]
    return all(is_known(work < least) for work in works) or not _has_cpu_kernel(active_dtype(query))


def starts_too_small(query: Tensor, key: Tensor) -> bool:
    """For a graph that serves every size, and so goes by the first. It matters only where we lead by little.

    There the op would cost small calls more than it could save on any large ones that follow.
    """
    work: Any = query.numel() * key.shape[-2]
    first = work.node.hint if isinstance(work, torch.SymInt) else work
    least = least_work(active_dtype(query))
    return not is_steered() and least > UNMASKED and first is not None and first < least


def is_mask_worth_reading(mask: Tensor, query: Tensor, irregular: float, softcap: float | None) -> bool:
    """`irregular` is the share of the queries that stock still gets. Each term is a share of stock's time."""
    if is_steered():
        return True
    _, heads, queries, size = query.shape
    # Padding is left out of the keys too.
    saved = 1 - _IRREGULAR_SLOWNESS * irregular - _OUR_TIME * (1 - irregular) ** 2
    reading = (_READING_FLOATS if mask.is_floating_point() else _READING_BOOLS) / (heads * size)
    spent = reading * len(mask) / len(query) + (_COPYING / queries if irregular else 0)
    return saved > spent / (1 if softcap is None else _EAGER_SLOWNESS)


def has_fused_kernel(x: Tensor, but: str | None = None) -> bool:
    """Whether a backend other than `but` attends on the device and in the dtype of `x` without storing scores."""
    return x.is_meta or _has_fused_kernel(x.device, active_dtype(x), but)


def was_steered() -> bool:
    """As `is_steered`, for eager code. A checkpoint may be recomputed after `use_backend` has ended."""
    return as_in_the_forward_pass(registry, registry.is_steered())


def are_heads(query: Tensor, key: Tensor, value: Tensor, may_group: bool) -> bool:
    """Whether these three, each `[B, H, T, D]`, have nothing to broadcast and nothing for SDPA to refuse."""
    if not query.is_floating_point():
        return False
    if not all(active_dtype(x) == active_dtype(query) and x.device == query.device for x in (key, value)):
        return False
    (rows, heads, _, size), (key_rows, key_heads, keys, key_size) = query.shape, key.shape
    if any(is_known(x.numel() == 0) for x in (query, key, value)):
        return False
    pairs = (rows, key_rows), (rows, value.shape[0]), (size, key_size), (key_heads, value.shape[1])
    is_grouped = is_known(heads % key_heads == 0 if may_group else heads == key_heads)
    return is_grouped and all(is_known(a == b) for a, b in (*pairs, (keys, value.shape[2])))


def may_be_packed(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    """Whether the shape and dtype allow it: all heads share the mask, and it does not learn."""
    if mask.dtype not in (torch.bool, torch.float32, query.dtype) or mask.requires_grad or mask.device != query.device:
        return False
    if not 2 <= mask.dim() <= 4:
        return False
    rows, heads, queries, keys = (1,) * (4 - mask.dim()) + tuple(mask.shape)
    allowed = (rows, query.shape[0]), (heads, 1), (queries, query.shape[2])
    return is_known(keys == key.shape[2]) and all(is_known(a == 1) or is_known(a == b) for a, b in allowed)


@torch.compiler.assume_constant_result
def is_sdpa_wanted() -> bool:
    """The user has chosen its kernel with `sdpa_kernel`, or may take a derivative that only SDPA has."""
    kernels = torch.backends.cuda
    is_any_allowed = kernels.flash_sdp_enabled() and kernels.math_sdp_enabled() and kernels.mem_efficient_sdp_enabled()
    return not is_any_allowed or in_func_transform() or in_forward_mode()


@torch.compiler.assume_constant_result
def is_steered() -> bool:
    return registry.is_steered()


@torch.compiler.assume_constant_result
def least_work(dtype: torch.dtype) -> int:
    """No call pays below this. Where PyTorch's float32 products are fast, as on Zen 3 and 4, we lead by a fifth."""
    return PADDED if dtype == torch.float32 and not products.is_float32_slow() else UNMASKED


@torch.compiler.assume_constant_result
def _has_fused_kernel(device: torch.device, dtype: torch.dtype, but: str | None) -> bool:
    return devices.architecture(device) == "cpu" or registry.has_fused_attention(device, dtype, but)


@torch.compiler.assume_constant_result
def _has_cpu_kernel(dtype: torch.dtype) -> bool:
    return not registry.why_unavailable(registry.find("cpu")) and dtype in library.DTYPES


@torch.compiler.assume_constant_result
def _leads_sdpa(dtype: torch.dtype) -> bool:
    return not registry.why_unavailable(registry.find("cpu")) and defers.leads_sdpa(dtype)
