"""Errors that the command reports in one line."""


class UsageError(Exception):
    """Something that the user gave or lacks. The message names it."""
