"""The programs at the two ends of a transfer between hosts, one module for each library.

Each module has an `End`, and `__main__` times them all in the same way.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

BLOCK = 64 << 10
PAGE = 4096


class Piece(NamedTuple):
    local: int
    remote: int
    length: int


class Sent(NamedTuple):
    packets: int = 0
    repeats: int = 0
    payload: int = 0

    def since(self, before: "Sent") -> "Sent":
        return Sent(*(now - then for now, then in zip(self, before, strict=True)))


@dataclass(frozen=True)
class Plan:
    """What one end is told."""

    library: str
    op: str
    size: int
    """Of each initiator's buffer. The target's holds them all."""
    initiators: int
    is_target: bool
    address: str
    folder: str
    """Both ends see it."""
    far_cpu: int | None
    """The other end's core, if they are pinned."""

    def pieces(self, initiator: int) -> list[Piece]:
        """What one operation moves."""
        if self.op == "blocks":
            # Shuffled at one end only, so that no sorting can join them.
            local = range(0, self.size, BLOCK)
            remote = random.Random(1).sample(local, len(local))
            return [Piece(here, there, BLOCK) for here, there in zip(local, remote, strict=True)]
        if self.op == "first batch":
            return [Piece(offset, offset, 8) for offset in range(0, self.size, PAGE)]
        return [Piece(0, initiator * self.size, self.size)]

    def registrations(self, buffer: memoryview) -> list[tuple[int, int]]:
        """The offset and length of each."""
        length = PAGE if self.op == "first batch" else len(buffer)
        return [(offset, length) for offset in range(0, len(buffer), length)]


class BaseEnd:
    def __init__(self, plan: Plan, buffer: memoryview) -> None:
        self.plan, self.buffer = plan, buffer

    def lend(self) -> str:
        """Serve the buffer from now on, and return what `connect` needs."""
        raise NotImplementedError

    def connect(self, contact: str, pieces: list[Piece]) -> Callable[[], object]:
        """Return a call that moves the pieces, and returns when they have arrived."""
        raise NotImplementedError

    def sent(self) -> Sent:
        """What the library itself has counted."""
        return Sent()
