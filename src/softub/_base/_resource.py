from contextlib import suppress
from typing import Any, Self
from weakref import WeakSet

from softub._base._errors import Error


class Resource:
    """Something with a repeatable close(), which `with` calls.

    A class with a native base can have no second one, and repeats these methods instead.
    """

    __slots__ = ()

    def close(self) -> None:
        """Release it. Closing again does nothing."""

    def _report_closing(self, error: Error) -> None:
        """Its owner has closed it, and has no way to raise what that raised."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def close_all(children: WeakSet[Any]) -> None:
    # Iterating would fail if another thread were just adding one.
    with suppress(KeyError):
        while True:
            children.pop().close()
