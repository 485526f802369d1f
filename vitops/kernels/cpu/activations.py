"""The activations that the kernels for linear layers can apply, by their numbers in csrc/abi.h."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
    F.silu,
)
