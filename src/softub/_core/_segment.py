"""Segments: memory that a device lends, and the tickets to it."""

import dataclasses
import operator
import secrets
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from softub._base import Closed, InvalidTicket, Resource, Timeout, public
from softub._core import _native
from softub._core._accelerator import AcceleratorBuffer
from softub._core._ticket import Ticket, access_of, rights_of

if TYPE_CHECKING:
    from softub._core._device import Device
    from softub._core._window._window import Window

_POPULATE_STEP = 4 << 20


@public("softub")
class Segment(Resource):
    """Memory that tickets give access to. Get one from `Device.alloc` or `Device.register`.

    The device keeps the memory alive, and its tickets valid, until one of the two is closed.
    """

    def __init__(self, device: "Device", memory: _native.Buffer, access: str) -> None:
        self._device = device
        self._size = memory.size
        self._where = memory.device
        self._access = access_of(rights_of(access))
        self._key = object()
        self._lock = threading.RLock()
        # The live tickets of each TokenID: one, or two after a rotation.
        self._tickets: dict[int, tuple[Ticket, ...]] = {}
        # TokenIDs under which a locked-out user may still be copying.
        self._draining: set[int] = set()
        self._own_ticket: Ticket | None = None
        device._native.charge(self._size)
        device._lent[self._key] = memory

    @property
    def buffer(self) -> "memoryview | Any":
        """The memory: a memoryview of bytes, or on a GPU an AcceleratorBuffer.

        Either stays usable after the segment is closed.
        """
        memory = self._memory()
        return AcceleratorBuffer(memory) if memory.on_accelerator else memory.view()

    @property
    def device(self) -> str:
        """Where its memory is: "cpu", or such as "cuda:0"."""
        return self._where

    @property
    def size(self) -> int:
        return self._size

    @property
    def access(self) -> str:
        return self._access

    def grant(
        self, access: str | None = None, *, offset: int = 0, nbytes: int | None = None
    ) -> Ticket:
        """Make a new ticket, by default with the segment's access and for all of it."""
        rights = rights_of(self._access if access is None else access)
        if rights & ~rights_of(self._access):
            raise ValueError(f"cannot grant {access!r}: the segment allows only {self._access!r}")
        offset = operator.index(offset)
        nbytes = self._size - offset if nbytes is None else operator.index(nbytes)
        if not 0 <= offset < offset + nbytes <= self._size:
            raise ValueError(
                f"cannot grant {nbytes:,} bytes at offset {offset:,}: a ticket covers 1 or more "
                f"of the segment's {self._size:,} bytes"
            )

        native = self._device._native
        native.check_open()
        with self._lock:
            memory = self._memory()
            value = secrets.randbits(32)
            ticket = Ticket(
                kind="segment",
                eid=self._device.eid,
                id=native.grant(memory, offset, nbytes, rights, value),
                token_value=value,
                address=memory.address + offset,
                size=nbytes,
                access=access_of(rights),
            )
            self._tickets[ticket.id] = (ticket,)
            self._device._granted_by[ticket.id] = self._key
        return ticket

    def map(self, offset: int = 0, nbytes: int | None = None, **options: Any) -> "Window":
        """The Home's own coherent window, which `buffer` is not. See `RemoteSegment.map`."""
        with self._lock:
            self._own_ticket = self._own_ticket or self.grant()
        with self._device.import_segment(self._own_ticket) as remote:
            return remote.map(offset, nbytes, **options)

    def _populate(self, start: int, end: int) -> None:
        """Take the page faults now that the first use of each page would, until it is closed."""
        with suppress(Closed):
            for offset in range(start, min(end, self._size), _POPULATE_STEP):
                self._memory().populate(offset, _POPULATE_STEP)

    def rotate(self, ticket: Ticket | str) -> Ticket:
        """Return a successor to `ticket`: the same TokenID with a new TokenValue.

        A TokenID accepts two values, so `ticket` keeps working, and any other ticket that shared
        its TokenID is locked out as if revoked.
        """
        ticket = self._own(ticket)
        with self._lock:
            live = self._tickets.get(ticket.id, ())
            if ticket not in live:
                self._memory()
                raise InvalidTicket(
                    "cannot rotate a ticket that is no longer valid; grant a new one"
                )
            successor = ticket
            while successor in live:
                successor = dataclasses.replace(ticket, token_value=secrets.randbits(32))
            self._keep(ticket, (ticket, successor))
        self._drain("rotate", ticket.id)
        return successor

    def revoke(self, ticket: Ticket | str) -> None:
        """Lock the ticket's holders out. Once this returns, they change nothing more."""
        ticket = self._own(ticket)
        with self._lock:
            if ticket in (live := self._tickets.get(ticket.id, ())):
                self._keep(ticket, tuple(other for other in live if other != ticket))
        self._drain("revoke", ticket.id)

    def close(self) -> None:
        """Revoke every ticket, and let go of the memory."""
        self._close(wait=True)

    def _close(self, *, wait: bool) -> None:
        """Without `wait`, a user that is stopped in mid-copy may still finish that copy.

        That is harmless in memory from `alloc`, which it has mapped. From registered memory it may
        read anything, so it needs another way to learn that it came too late.
        """
        if self._device._native.inherited:
            return
        try:
            with self._lock:
                for tickets in list(self._tickets.values()):
                    self._keep(tickets[0], ())
                for token_id in list(self._draining):
                    # Asking also lets the device forget the leases that have ended.
                    if not self._device._native.wait_until_unused(token_id, 0) and wait:
                        self._drain("close", token_id)
                if (memory := self._device._lent.pop(self._key, None)) is not None:
                    self._device._native.forget(memory)
                    self._device._native.refund(self._size)
        except Closed:
            pass  # the device is closing, which does the same for all its segments

    def _try_revoke(self, ticket: Ticket) -> bool:
        """`revoke` without the wait. Returns whether its last copy or view has ended."""
        with self._lock:
            if ticket in self._tickets.get(ticket.id, ()):
                self._keep(ticket, ())
            if unused := self._device._native.wait_until_unused(ticket.id, 0):
                self._draining.discard(ticket.id)
            return unused

    def _memory(self) -> _native.Buffer:
        self._device._native.check_open()
        try:
            return self._device._lent[self._key]
        except KeyError:
            raise Closed("the segment is closed") from None

    def _own(self, ticket: Ticket | str) -> Ticket:
        self._device._native.check_open()
        ticket = ticket if isinstance(ticket, Ticket) else Ticket.parse(ticket)
        # Ignoring another segment's ticket would let the caller believe that it was revoked.
        if ticket.kind != "segment" or ticket.eid != self._device.eid:
            raise InvalidTicket("that ticket is not for a segment of this device")
        if self._device._granted_by.get(ticket.id, self._key) is not self._key:
            raise InvalidTicket("that ticket is for another segment of this device")
        return ticket

    def _keep(self, sample: Ticket, tickets: tuple[Ticket, ...]) -> None:
        """Make `tickets` the only valid ones under the TokenID of `sample`."""
        native = self._device._native
        self._draining.add(sample.id)
        if tickets:
            values = tickets[0].token_value, tickets[-1].token_value
            native.set_token_values(sample.id, sample.address, *values)
            self._tickets[sample.id] = tickets
        else:
            native.free_token_id(sample.id)
            del self._tickets[sample.id], self._device._granted_by[sample.id]

    def _drain(self, action: str, token_id: int) -> None:
        timeout = self._device.timeout
        if not self._device._native.wait_until_unused(token_id, timeout):
            raise Timeout(
                f"{action}: a process on this host has been stopped in mid-copy for {timeout:g} s, "
                "or with a shared window, or it still has a view of GPU memory. It starts no new "
                "copy, and the memory stays alive; resume or end that process and try again"
            )
        self._draining.discard(token_id)

    def __repr__(self) -> str:
        return f"<Segment of {self._size:,} bytes, {self._access!r}>"
