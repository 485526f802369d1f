"""The vLLM plugin. `layers` imports vLLM; `calls` needs only torch."""

import os


def load() -> None:
    """The entry point that vLLM calls in each of its processes."""
    setting = os.environ.get("VITOPS_VLLM") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"VITOPS_VLLM must be 0 or 1, got {setting!r}")
    if setting == "1":
        from vitops.integrations.vllm.layers import register

        register()
