"""Many tensors in each call to a region."""

from collections.abc import Callable
from typing import Any

# No stripe that a call uses can move until it returns, so calls stay short.
_MAX_BYTES = 256 << 20
_MAX_PIECES = 1 << 16


class Batch:
    def __init__(
        self, one: Callable[[Any, int], None], many: Callable[[list[tuple[int, Any]]], None]
    ) -> None:
        """The two are a region's `write` and `write_many`, or `read_into` and `read_many`."""
        self._one, self._many = one, many
        self._pieces: list[tuple[int, Any]] = []
        self._nbytes = 0

    def add(self, data: Any, offset: int, nbytes: int) -> None:
        if nbytes > _MAX_BYTES:
            self._one(data, offset)  # which uses a stripe at a time
            return
        if self._nbytes + nbytes > _MAX_BYTES or len(self._pieces) == _MAX_PIECES:
            self.flush()
        self._pieces.append((offset, data))
        self._nbytes += nbytes

    def flush(self) -> None:
        if self._pieces:
            self._many(self._pieces)
        self._pieces, self._nbytes = [], 0
