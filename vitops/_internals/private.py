"""A name that its library may drop."""

import sys
import warnings
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any


class MissingNameError(RuntimeError):
    """The installed release of a library lacks a private name. The message says what that costs."""

    def __init__(self, library: str, name: str, cost: str) -> None:
        super().__init__(f"{library} {sys.modules[library].__version__} has no {name}, so {cost}")


@dataclass(frozen=True)
class Private:
    """Looked up at first use, so that defining one imports nothing."""

    path: str  # "module:attribute"
    cost: str  # of its absence: the end of a sentence

    def get(self) -> Any:
        return self._found

    @cached_property
    def _found(self) -> Any:
        try:
            return resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            library = self.path.replace(":", ".").partition(".")[0]
            raise MissingNameError(library, self.path.replace(":", "."), self.cost) from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)

    def why_missing(self) -> str | None:
        try:
            self.get()
        except MissingNameError as error:
            return str(error)
        return None

    def or_else(self, stand_in: Any) -> Any:
        """For a feature that goes on in a lesser form, with a warning."""
        try:
            return self.get()
        except MissingNameError as error:
            warnings.warn(f"vitops: {error}", stacklevel=2)
            return stand_in


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function closes over. `inspect` would also disassemble it, in every call."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
