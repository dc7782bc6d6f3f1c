"""Jetty groups: several Jetties behind one ticket."""

import secrets
import weakref
from typing import TYPE_CHECKING

from softub._base import Closed, Resource, public
from softub._core._opcodes import choose
from softub._core._ticket import Ticket

if TYPE_CHECKING:
    from softub._core._device import Device


@public("softub")
class JettyGroup(Resource):
    """Passes each message to one of up to 32 Jetties. Get one from `Device.create_jetty_group`."""

    def __init__(self, device: "Device", by: str) -> None:
        number = device._native.add_group(choose("by", {"turn": False, "hint": True}, by))
        self._device = device
        self._by = by
        self._ticket = Ticket(
            kind="jetty", eid=device.eid, id=number, token_value=secrets.randbits(32)
        )
        self._finalizer = weakref.finalize(self, device._native.remove_group, number)

    @property
    def id(self) -> int:
        return self._ticket.id

    def grant(self) -> Ticket:
        """The ticket with which others send to the group. They import it as a Jetty's."""
        self._check_open()
        return self._ticket

    def close(self) -> None:
        """Refuse further messages to the group. Its Jetties stay open."""
        self._finalizer()

    def _check_open(self) -> None:
        self._device._native.check_open()
        if not self._finalizer.alive:
            raise Closed("the Jetty group is closed")

    def __repr__(self) -> str:
        return f"<JettyGroup {self.id}, by {self._by!r}>"
