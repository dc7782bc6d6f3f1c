"""A model's configuration space."""

import threading
from dataclasses import dataclass, field

from softub._base import headers
from softub._management import registers as cfg0
from softub._management import words
from softub.hostdev import _layout as at

# Available, and has a UPI.
_FEATURES = 1 | 1 << 5
_TOKEN_ID = headers.TOKEN_ID_LIMIT - 1


@dataclass(frozen=True)
class User:
    """The host that has claimed the model."""

    eid: int
    cna: int
    # The message queue that the claim came from, by which a repeat of it is known.
    queue: int
    token_value: int = field(repr=False)


class ConfigSpace:
    """Undefined locations read as 0 and ignore writes. Any thread may raise an interrupt."""

    def __init__(
        self, *, guid: int, eid: int, cna: int, upi: int, class_code: int, vectors: int
    ) -> None:
        self.user: User | None = None
        self._lock = threading.Lock()
        self._fixed = {
            cfg0.VERSION: (at.USER_CNA + 1) << 4 | 1,
            cfg0.FEATURES: _FEATURES,
            **dict(words(cfg0.GUID, guid)),
            **dict(words(cfg0.EID, eid)),
            cfg0.CNA: cna,
            cfg0.UPI: upi,
            at.CFG1: (at.RESOURCE_ACCESS - at.CFG1 + 1) << 4 | 1,
            at.CLASS_CODE: class_code,
            at.INTERRUPTS: (at.PENDING - at.INTERRUPTS + 1) << 4 | 1,
            at.VECTORS: vectors,
        }
        # The writable bits of each register.
        self._writable = {
            at.DMA_TOKEN_ID: _TOKEN_ID,
            at.BUS_ACCESS: 1,
            at.RESOURCE_ACCESS: 1,
            at.INTERRUPTS_ON: 1,
            at.INTERRUPT_ID: at.WORD_MASK,
            at.INTERRUPT_ADDRESS: at.WORD_MASK,
            at.INTERRUPT_ADDRESS + 1: at.WORD_MASK,
            at.INTERRUPT_TOKEN_ID: _TOKEN_ID,
            at.MASK: (1 << vectors) - 1,
            at.HOST_TOKEN_VALUE: at.WORD_MASK,
        }
        self._values: dict[int, int] = {}

    def __getitem__(self, address: int) -> int:
        return self._fixed.get(address) or self._values.get(address, 0)

    def reset(self, user: User | None) -> None:
        values = {}
        if user:
            values = {**dict(words(at.USER_EID, user.eid)), at.USER_CNA: user.cna}
        with self._lock:
            self._values, self.user = values, user

    def read(self, address: int) -> int:
        return 0 if address == at.HOST_TOKEN_VALUE else self[address]

    def write(self, address: int, value: int, enabled: int) -> None:
        if bits := self._writable.get(address, 0) & enabled:
            with self._lock:
                self._values[address] = self[address] & ~bits | value & bits

    def take_due(self, raised: int = 0) -> list[int]:
        """Make the vectors in a bitmap pending, and take out those that may be sent now."""
        with self._lock:
            pending = self[at.PENDING] | raised if self.user else 0
            due = pending & ~self[at.MASK] if self[at.INTERRUPTS_ON] & self[at.BUS_ACCESS] else 0
            self._values[at.PENDING] = pending & ~due
        return [vector for vector in range(due.bit_length()) if due >> vector & 1]
