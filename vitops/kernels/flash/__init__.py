"""The `flash_attn` and `torch_flash` backends: other people's flash kernels, brought to the contract."""

from vitops.kernels.flash import flash_attn, torch_flash  # noqa: F401
