"""What an op is: its schema, registration, autograd, autocast and Python wrapper. Importing this registers all."""

from vitops.ops import (  # noqa: F401
    attention,
    cached_attention,
    flops,
    grid,
    grid_bias_attention,
    int8,
    linear,
    rotary,
    rotary_attention,
)

flops.register_formulas()
