"""The lender and the clients of a store of objects, one module for each library.

Each module has `lend` and a `Client`, and `__main__` times them all in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.model import MIB

SIZE = 1024 * MIB
BLOCK = 16 << 10


@dataclass(frozen=True)
class Plan:
    """What one process is told."""

    library: str
    address: str
    """Of its own host."""
    lender: str
    """The address of the lender's host."""
    folder: str
    """Both hosts see it."""
    is_lender: bool = False


class BaseClient:
    """Its calls give what the library returns, which is judged once the clock has stopped."""

    FILLER = 64
    """The size of the objects that only fill the store."""

    def __init__(self, plan: Plan, memory: memoryview) -> None:
        """Every block will lie in `memory`."""

    def prepare(self, blocks: Any) -> Any:
        """Return what the library's calls take for this array, which has a row for each key."""
        return blocks

    def put(self, keys: list[str], blocks: Any) -> Any:
        raise NotImplementedError

    def stored(self, answer: Any) -> bool:
        return all(answer)

    def get(self, keys: list[str], blocks: Any) -> Any:
        raise NotImplementedError

    def got(self, answer: Any) -> bool:
        return all(answer)

    def last(self, blocks: Any) -> Any:
        """Return what the last `get` gave, which was asked to fill this array."""
        return blocks

    def look_up(self, keys: list[str]) -> Sequence[Any]:
        """Return something false for each key that is absent."""
        raise NotImplementedError

    def remove(self, keys: list[str]) -> object:
        raise NotImplementedError
