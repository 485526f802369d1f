"""Where the commands print."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def plain_console(*, stderr: bool = False) -> Console:
    """File names and other packages' errors stay text: nothing in them is read as markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def with_progress(items: Iterable[Item], count: int, doing: str) -> Iterable[Item]:
    return track(items, doing, count, console=plain_console(stderr=True), transient=True)


def quieten_libraries() -> None:
    """The commands count graph breaks themselves and report errors in one line, so these logs are noise."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.disable_progress_bar()
    logging.disable(logging.WARNING)
