"""The vLLM plugin. `layers` imports vLLM; `calls` needs only torch."""
