"""Failures that a user is told about in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

import softub


class Failure(softub.Error):
    """A command cannot go on. `status` is what it exits with."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class BadUsage(Failure):
    """The options make no sense, alone or together."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


@contextmanager
def usage_errors(lead: str = "") -> Iterator[None]:
    """For a call whose settings all come from the command line."""
    try:
        yield
    except softub.InvalidSetting as error:
        raise BadUsage(f"{lead}{error}") from None


# Anything else is a bug, and its traceback is wanted.
EXPECTED = (softub.Error, OSError, MemoryError)


def describe(error: BaseException) -> str:
    return str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
