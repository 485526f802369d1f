"""Where the commands print."""

from rich.console import Console


def plain_console(*, stderr: bool = False) -> Console:
    """File names and other packages' errors stay text: nothing in them is read as markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)
