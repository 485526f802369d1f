"""Errors that the command reports in one line."""


class UsageError(Exception):
    """Something that the user gave or lacks. The message names it."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
