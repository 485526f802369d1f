"""FSDP's private names."""

from torch import nn


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether FSDP stores the module's own weights. The module that FSDP was applied to may be any above it."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))
