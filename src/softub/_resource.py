from typing import Self


class Resource:
    """Something with a repeatable close(), which `with` calls."""

    __slots__ = ()

    def close(self) -> None:
        """Release it. Closing again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
