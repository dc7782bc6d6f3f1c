"""A counter in remote memory."""

import operator
from typing import ClassVar

from softub._base import Timeout, public
from softub._core import Memory, Place, Wait


@public("softub.memory")
class Counter:
    """A signed 64-bit integer at `offset`. Nobody holds it, so no death can block it."""

    SIZE: ClassVar[int] = 8

    def __init__(self, memory: Memory, offset: int = 0) -> None:
        self._place = Place("Counter", memory, offset, self.SIZE)

    @property
    def value(self) -> int:
        return int.from_bytes(self._place.read(self.SIZE), "little", signed=True)

    def add(self, amount: int = 1) -> int:
        """Add atomically, and return the value before."""
        old = self._place.memory.fetch_add(self._place.offset, amount)
        return old - (old >> 63 << 64)

    def wait_for(self, at_least: int, timeout: Wait = ...) -> int:
        """Return the value, once it is seen to be `at_least` that."""
        at_least, seen = operator.index(at_least), 0

        def short_of_it() -> bool:
            nonlocal seen
            seen = self.value
            return seen < at_least

        place = self._place
        with place.limited(timeout):
            if place.poll(short_of_it, seconds := place.seconds(timeout)):
                return seen
        raise Timeout(
            f"waited {seconds:g} s for {place.name} to reach {at_least:,}, and it is at "
            f"{seen:,}; check that those who add to it are running"
        )

    def __repr__(self) -> str:
        return f"<{self._place.name.removeprefix('the ')}>"
