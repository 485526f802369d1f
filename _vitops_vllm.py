"""The entry point that vLLM calls in each of its processes.

It sits outside the package so that, while the plugin is off, vLLM imports nothing else of vitops.
"""

import os


def load() -> None:
    setting = os.environ.get("VITOPS_VLLM") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"VITOPS_VLLM must be 0 or 1, got {setting!r}")
    if setting == "1":
        from vitops.integrations.vllm.layers import register

        register()
