"""Whether a call should go to our op, by its device, its size and what is watching it. None of this warns."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

from vitops.integrations.attention import choice
from vitops.integrations.watching import FUNCTION_MODES, is_compiled, is_traced, why_watched
from vitops.kernels.choice import registry
from vitops.ops.autocast import active_dtype

# A kernel with no bias of its own takes it as wider heads, with up to three times the products. That pays only where
# stock would write and read the scores of at least this many tokens.
_LONG = 1024


def suits_our_op(states: Tensor, stock_stores_scores: bool) -> bool:
    """`states` is `[B, rows, columns, channels]`."""
    if not _is_unwatched(states) or states.dim() != 4 or choice.is_sdpa_wanted():
        return False
    if choice.is_steered():
        return True
    batch, rows, columns, channels = states.shape
    if is_known(states.numel() * rows * columns < choice.UNMASKED):
        return False
    if states.is_cpu:
        heads = states.new_empty(()).expand(batch, 1, rows * columns, channels)
        leads = not choice.is_sdpa_faster(heads, heads, choice.UNMASKED)
    else:
        leads = _adds_the_bias(states.device, active_dtype(states))
    return leads or (stock_stores_scores and is_known(rows * columns >= _LONG) and choice.has_fused_kernel(states))


def _is_unwatched(states: Tensor) -> bool:
    """A graph that will be stored, as by `torch.jit.trace` or an export, must still run where vitops is absent."""
    is_stored = not is_compiled() if torch.compiler.is_dynamo_compiling() else is_traced(states)
    return type(states) is Tensor and not states.is_nested and not is_stored and not why_watched(FUNCTION_MODES)


@torch.compiler.assume_constant_result
def _adds_the_bias(device: torch.device, dtype: torch.dtype) -> bool:
    """In float32 a GPU spends its time on the products, where we have no lead."""
    able = (each for each in registry.backends() if "grid_bias" in each.features and each.is_fused_on(device, dtype))
    return dtype.itemsize == 2 and any(not registry.why_unavailable(each) for each in able)
