"""What `patch` did to an encoder, and what its calls have done since. A record holds no module."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from vitops.integrations import overrides
from vitops.integrations.notices import Notices

PATCHED, NOT_COMPILED = "attention patched", "not compiled"
RUNS_UNCOMPILED = "a block runs uncompiled"


@dataclass(eq=False)
class Account:
    """One block's part of the record."""

    attention: str = "attention not patched"
    why_stock: str | None = None  # why its attention did not reach our op in its last call
    why_uncut: str | None = None  # why its own code, and not our op, cuts its tokens by their offsets
    compiling: str = NOT_COMPILED

    def __str__(self) -> str:
        uncut = f", but it cuts its tokens apart itself, because {self.why_uncut}" if self.why_uncut else ""
        as_stock = f", but its last call did not reach our op, because {self.why_stock}" if self.why_stock else ""
        return f"{self.attention}{uncut or as_stock}; {self.compiling}"


@dataclass(eq=False)
class Record:
    notices: Notices = field(default_factory=Notices)
    accounts: dict[int, Account] = field(default_factory=dict)  # by each block's position
    linear_layers: int = 0  # how many take our product
    has_steps: bool = False  # True for a stack that may generate, a few tokens at a time.

    def warnings(self) -> list[str]:
        """Those that no block's account repeats."""
        told = " ".join(each.compiling for each in self.accounts.values())
        given = self.notices.given.copy().items()
        return [
            f"{effect}, because {cause}" for cause, effect in given if effect != RUNS_UNCOMPILED or cause not in told
        ]


def open_account(block: nn.Module, attending: Iterable[nn.Module]) -> Account:
    """The modules that attend keep the block's account too. In their own state, it would split the blocks' graph."""
    account = overrides.kept(block, Account) or Account()
    for module in (block, *attending):
        overrides.keep(module, account)
    return account


def note_attention(module: nn.Module, why_stock: str | None) -> None:
    if not torch.compiler.is_dynamo_compiling() and (account := overrides.kept(module, Account)):
        account.why_stock = why_stock


def set_quiet(model: nn.Module, is_quiet: bool) -> None:
    """A model that was served unasked gives no warning, and its pickles and exports are stock's."""
    for module in model.modules():
        overrides.save_with_pickles(module, not is_quiet)
        if record := overrides.kept(module, Record):
            record.notices.is_quiet = is_quiet


def grouped(accounts: dict[int, Account]) -> dict[str, str]:
    """Names such as "blocks 0-3, 5" for the blocks that fared alike, each with their account."""
    by_text = defaultdict(list)
    for index, account in accounts.items():
        by_text[str(account)].append(index)
    return {f"block{'s' * (len(each) > 1)} {_ranges(each)}": text for text, each in by_text.items()}


def _ranges(indices: list[int]) -> str:
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
