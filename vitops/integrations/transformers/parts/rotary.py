"""The rotary module: its own formula and its own frequencies, less the damage that casts and `to_empty` do to them."""

from typing import Any

import torch
from torch import Tensor

from vitops._internals.torch import CONVERT
from vitops.integrations.notices import Notices
from vitops.ops.tables import frequencies

# The second is transformers' copy of the first. A cast or `to_empty` strikes both, and an edit seldom does.
_BUFFERS = ("inv_freq", "original_inv_freq")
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


def convert(module: Any, _: Notices, /, *args: Any, **kwargs: Any) -> Any:
    """This replaces what `to` and `to_empty` call. The buffers are in no checkpoint, so nothing else refills them."""
    before = dict(module.named_buffers(remove_duplicate=False))
    converted = getattr(type(module), CONVERT)(module, *args, **kwargs)
    for name in before.keys() & _BUFFERS:
        old, new = before[name], getattr(module, name)
        if new is not old and not new.is_meta:
            new.detach().copy_(_exact(module, new.device) if old.is_meta else old)
    return converted


def refill_if_lost(module: Any, notices: Notices) -> None:
    """Refill the frequencies of a module that went through `to_empty` before it was patched."""
    buffers = [getattr(module, name) for name in _BUFFERS]
    if not any(each.is_meta or _are_falling(each) for each in buffers):
        for name, each in zip(_BUFFERS, buffers, strict=True):
            setattr(module, name, _exact(module, each.device).to(each.dtype))
        notices.give("inv_freq was refilled from the config", "it held no falling frequencies, as after to_empty")


def _are_falling(values: Tensor) -> bool:
    first, last = values[0], values[-1]
    return bool(1e-6 < first < 1e6 and (0 < last < first or len(values) == 1) and (values.diff() <= 0).all())
