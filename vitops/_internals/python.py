"""Python's private names."""

import runpy


def run_as_main(module: str, *, sets_argv: bool) -> None:
    """Run a module in the existing `__main__`, by the function that `python -m` calls.

    The public `runpy.run_module` takes its `__main__` away on return, when threads and exit handlers still need it.
    """
    runpy._run_module_as_main(module, sets_argv)  # type: ignore[attr-defined]
