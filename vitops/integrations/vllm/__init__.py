"""The vLLM plugin. `calls` and `mlps` need only torch, and the other modules import vLLM."""

import os
from importlib import import_module


def load() -> None:
    """The entry point that vLLM calls in each of its processes."""
    setting = os.environ.get("VITOPS_VLLM") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"VITOPS_VLLM must be 0 or 1, got {setting!r}")
    if setting == "1":
        import_module(f"{__name__}.layers").register()
    import_module(f"{__name__}.quantization")
