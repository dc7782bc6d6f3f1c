"""Receive queues: the buffers that the messages for one Jetty, or for several, fill."""

import operator
import secrets
import weakref
from typing import TYPE_CHECKING, Any, Self

from softub._base import MAX_DEPTH, close_all, public
from softub._core import _native
from softub._core._buffers import Data
from softub._core._opcodes import checked_range

if TYPE_CHECKING:
    from softub._core._device import Device
    from softub._core._group import JettyGroup
    from softub._core._jetty import Jetty


@public("softub")
class ReceiveQueue(_native.ReceiveQueue):
    """Receives that several Jetties draw on. Get one from `Device.create_receive_queue`.

    Each receive completes on the Jetty that its message was sent to.
    """

    __slots__ = ("_depth", "_device", "_jetties", "_token")

    def __init__(self, device: "Device", depth: int, shared: bool = True) -> None:
        super().__init__(device._native, checked_range("depth", depth, 1, MAX_DEPTH), shared)
        self._device = device
        self._depth = depth
        self._jetties: weakref.WeakSet[Jetty] = weakref.WeakSet()
        self._token: int | None = None

    @property
    def id(self) -> int:
        """What events call it."""
        return self._id

    def post_recv(self, out: Data, *, wr_id: Any = None) -> None:
        """Offer `out` for one message, or for one write's immediate."""
        self._post(out, wr_id)

    def arm(self, low_water: int) -> None:
        """Ask for one "jfr_limit" event, when a message leaves fewer receives than `low_water`."""
        if not 0 <= operator.index(low_water) <= self._depth:
            raise ValueError(
                f"low_water must be from 0 (never) to the depth, {self._depth:,}, got {low_water}"
            )
        self._watch(low_water)

    def close(self) -> None:
        """Close it and its Jetties. Its buffers are never touched again."""
        close_all(self._jetties)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _token_for(self, group: "JettyGroup | None") -> int:
        """The queue checks the senders' token, so its Jetties and their group all have the same."""
        if self._token is None:
            self._token = secrets.randbits(32) if group is None else group._ticket.token_value
        if group is not None and group._ticket.token_value != self._token:
            raise ValueError(
                "a receive queue can serve a group only if its first Jetty was in that group; "
                "give the group a queue of its own"
            )
        return self._token

    def __repr__(self) -> str:
        return f"<ReceiveQueue {self._id}, depth {self._depth}>"
