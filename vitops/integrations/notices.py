"""Warnings about what runs as it is."""

import warnings

import torch


class Notices:
    """The warnings given about one encoder. It holds no module, so a copy of a block does not copy the encoder."""

    is_quiet = False  # True if the user did not ask for vitops. Causes are then recorded, and no warning is given.

    def __init__(self) -> None:
        self.given: dict[str, str] = {}  # each cause's effect

    @torch.compiler.assume_constant_result  # Dynamo then runs this method, and does not trace it.
    def give(self, effect: str, cause: str) -> None:
        """Warn once for each cause."""
        if cause not in self.given:
            self.given[cause] = effect
            if not self.is_quiet:
                warnings.warn(f"vitops: {effect}, because {cause}", stacklevel=2)

    @torch.compiler.assume_constant_result
    def must_store_stock(self) -> bool:
        """Whether this pass goes into a file that cannot hold our ops, or whose owner knows nothing of them."""
        is_stored = torch.compiler.is_exporting() or torch.jit.is_tracing()
        return is_stored and (self.is_quiet or torch.onnx.is_in_onnx_export())


class NoNotices(Notices):
    """For a decoder, whose calls often go to stock. Its blocks' accounts hold the cause."""

    def give(self, effect: str, cause: str) -> None:
        pass


def first_line(error: BaseException) -> str:
    """The type and the message of an error, or of the one that a compiler has wrapped in it."""
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
