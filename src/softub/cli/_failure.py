"""Failures that a user is told about in one line."""

import softub


class Failure(Exception):
    """A command cannot go on. `status` is what it exits with."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class BadUsage(Failure):
    """The options make no sense, alone or together."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


# Anything else is a bug, and its traceback is wanted.
EXPECTED = (Failure, softub.Error, OSError, MemoryError)


def describe(error: BaseException) -> str:
    return str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
