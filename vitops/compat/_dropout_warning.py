"""The warning about dropout. Its decorator imports Dynamo, which takes seconds, so this is imported at first use."""

import warnings
from functools import cache

import torch


@torch.compiler.assume_constant_result  # Dynamo then runs this, and does not trace it.
def warn() -> None:
    _warn_once()


@cache
def _warn_once() -> None:
    warnings.warn("vitops: attention runs on SDPA, which may store its scores, because dropout_p is set", stacklevel=2)
