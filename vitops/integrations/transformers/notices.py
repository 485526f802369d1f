"""Warnings about what runs as it is."""

import warnings

import torch


class Notices:
    """One tower's. It holds no module, so a copy of a block does not drag the tower along."""

    def __init__(self) -> None:
        self.given: dict[str, str] = {}  # the effect of each cause

    @torch.compiler.assume_constant_result  # so Dynamo runs it, and does not trace it
    def give(self, effect: str, cause: str) -> None:
        """Once for each cause."""
        if cause not in self.given:
            self.given[cause] = effect
            warnings.warn(f"vitops: {effect}, because {cause}", stacklevel=2)
