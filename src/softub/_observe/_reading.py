"""Metrics that are read on a thread, since a silent peer is waited for longer than a scrape is."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from softub._base import Error
from softub._coord import in_background

# A subject, its labels, and its values by name.
Series = tuple[str, Mapping[str, object], Mapping[str, float]]

_Result = TypeVar("_Result")
_log = logging.getLogger("softub.pool")


def started(call: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
    """On a thread that the process does not wait for at its exit."""
    result: Future[_Result] = Future()

    def run() -> None:
        try:
            result.set_result(call(*arguments))
        except Exception as error:
            result.set_exception(error)

    in_background(run)
    return result


class Reading:
    """One at a time: a scrape joins the one that an earlier scrape left waiting."""

    def __init__(self, read: Callable[[], Iterable[Series]], complaint: str) -> None:
        self._read, self._complaint, self._problem = read, complaint, ""
        self._current: Future[list[Series]] = Future()
        self._current.set_result([])

    def start(self) -> None:
        if self._current.done():
            self._current = started(lambda: list(self._read()))

    def result(self, deadline: float) -> list[Series]:
        """Empty if it fails or is late. Each new problem is logged once."""
        try:
            found, self._problem = self._current.result(deadline - time.monotonic()), ""
        except (Error, ValueError, TimeoutError) as error:
            if (problem := str(error) or "its directory does not answer") != self._problem:
                _log.warning("%s: %s", self._complaint, problem)
            found, self._problem = [], problem
        return found
