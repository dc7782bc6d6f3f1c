"""A node's Entities: which have a device, and what the UBFM has given them."""

from dataclasses import dataclass, field

from softub._core import Ticket, _native
from softub._management import UBFM_UPI, Refusal, Status, images
from softub._topology import ENTITY_BITS

MAX_ENTITIES = (1 << ENTITY_BITS) - 1
MAX_TICKETS = 256


def padded(ticket: Ticket) -> bytes:
    """As a slot holds it, in whole words."""
    text = str(ticket).encode()
    return text + b" " * (-len(text) % 4)


def unpadded(held: bytes) -> str:
    return held.decode("ascii", "replace").strip()


@dataclass
class Registration:
    eid: int
    upi: int
    # By slot. They hold TokenValues, and are kept nowhere else.
    tickets: dict[int, bytes] = field(default_factory=dict, repr=False)


class Entities:
    def __init__(self, network: _native.Network, node: int) -> None:
        self._network = network
        self._node = node
        self._reserved: set[int] = set()
        self._last = 0
        self._access: dict[int, list[int]] = {}
        self.registered: dict[int, Registration] = {}

    @property
    def bitmap(self) -> int:
        return sum(1 << entity for entity in self.registered)

    def reserve(self) -> int | None:
        """Allocate round-robin, so that a late packet seldom reaches an Entity's next owner."""
        for _ in range(MAX_ENTITIES):
            self._last = self._last % MAX_ENTITIES + 1
            if self._last not in self._reserved:
                self._reserved.add(self._last)
                return self._last
        return None

    def release(self, entity: int) -> None:
        self._reserved.discard(entity)
        if entity in self.registered:
            self._clear(entity)

    def register(self, entity: int, eid: int, upi: int) -> None:
        if entity not in self._reserved:
            raise Refusal(Status.NO_SUCH_OBJECT)
        if eid == 0 or upi in (0, UBFM_UPI):
            raise Refusal(Status.BAD_PARAMETER)
        known = self.registered.get(entity)
        if known is None or (known.eid, known.upi) != (eid, upi):
            self.registered[entity] = Registration(eid, upi)
            self._network.set_entity(self._node, entity, eid, upi)
            self._network.set_access(self._node, entity, self._access.get(entity))

    def deregister(self, eid: int) -> None:
        """The Entity stays reserved until its device closes."""
        for entity, registration in self.registered.items():
            if registration.eid == eid:
                return self._clear(entity)
        raise Refusal(Status.NO_SUCH_OBJECT)

    def set_access(self, content: bytes) -> None:
        before, self._access = self._access, images.decode_access(content)
        for entity in self.registered:
            if before.get(entity) != self._access.get(entity):
                self._network.set_access(self._node, entity, self._access.get(entity))

    def hold_ticket(self, entity: int, slot: int, ticket: bytes) -> None:
        """An empty `ticket` clears the slot. Only the part creates slots beyond MAX_TICKETS."""
        if entity not in self.registered:
            raise Refusal(Status.NO_SUCH_OBJECT)
        if slot >= MAX_TICKETS and slot not in self.registered[entity].tickets:
            raise Refusal(Status.OUT_OF_RESOURCES)
        self.registered[entity].tickets[slot] = ticket

    def ticket(self, entity: int, slot: int) -> bytes:
        registration = self.registered.get(entity)
        if registration is None or not registration.tickets.get(slot):
            raise Refusal(Status.NO_SUCH_OBJECT)
        return registration.tickets[slot]

    def _clear(self, entity: int) -> None:
        del self.registered[entity]
        self._network.set_entity(self._node, entity, 0, 0)
