"""What an op is: its schema, registration, autograd, autocast and Python wrapper. Importing this registers all."""

from vitops.ops import attention, flops, grid, grid_bias_attention, int8, linear, rotary, rotary_attention  # noqa: F401

flops.register_formulas()
