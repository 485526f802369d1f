"""The rotary module: its own formula and its own frequencies, less the rounding of a cast."""

from typing import Any

import torch
from torch import Tensor

from vitops.ops.tables import frequencies

# After the leading bit, float16 keeps ten. Two more allow for an exponent that is judged too high.
_KEPT_BITS = 12


class _WithFrequencies:
    def __init__(self, module: Any, inv_freq: Tensor) -> None:
        self.module, self.inv_freq = module, inv_freq

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def forward(module: Any, stock_forward: Any, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if type(module).forward is not stock_forward:
        return type(module).forward(module, x, *args, **kwargs)
    return type(module).forward(_WithFrequencies(module, _unrounded(module, x.device)), x, *args, **kwargs)


def _unrounded(module: Any, device: torch.device) -> Tensor:
    """The exact frequencies, if the module holds them rounded. A tensor decides, so a trace sees later edits too."""
    held: Tensor = module.inv_freq
    if held.is_meta:
        return _exact(module, device)
    if held.requires_grad or held.shape != module.original_inv_freq.shape:
        return held
    # transformers keeps a copy. A cast rounds both, and an edit seldom changes both.
    held, original = held.to(device, torch.float32), module.original_inv_freq.to(device, torch.float32)
    exact = _exact(module, device)
    # A cast there and back would be simpler, but Inductor drops it (pytorch#185337).
    in_last_places = held * 2 ** (_KEPT_BITS - exact.log2().floor())
    is_short = in_last_places == in_last_places.floor()
    is_near = (held - exact).abs() <= 2**-7 * exact + 2**-24
    return torch.where((is_short & is_near & (held == original)).all(), exact, held)


def has_plain_frequencies(module: Any) -> bool:
    """Whether a module that has just been built holds the frequencies that we would work out."""
    return torch.allclose(module.inv_freq.float(), _exact(module, module.inv_freq.device))


def _exact(module: Any, device: torch.device) -> Tensor:
    return frequencies(module.inv_freq.shape[0], module.config.rope_parameters["rope_theta"], device)
