"""One try of a handshake, which tells a peer that is silent from one that fails it."""

import errno
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from softub._base import PeerLost, Timeout, join_address
from softub._coord import Gone, Location, Message, Unreachable
from softub._core import Trust
from softub.transfer import _handshake
from softub.transfer._deadlines import FIRST_TRY, Deadline

_NO_ROUTE = errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN


class Answer(NamedTuple):
    route: "Route"
    message: Message
    # The peer wrote it between these two values of our `time.monotonic()`.
    asked: float
    heard: float


class Route:
    """Where one engine listens: the location that it is known by, and others on its rails."""

    def __init__(
        self, location: Location, others: Iterable[Location] = (), *, reached: bool = False
    ) -> None:
        self.location = location
        # Until it has been, having no route to it means a wrong address, and not silence.
        self.reached = reached
        self._all = [location, *others]
        self._current = 0
        self._unrouted: set[Location] = set()

    def try_asking(
        self, addresses: Sequence[int], trust: Trust, timeout: float, deadline: Deadline
    ) -> Answer | None:
        """None if it is silent for `timeout`. A location that is cut off gives way to the next."""
        asked, location = time.monotonic(), self._all[index := self._current]
        arguments = location, addresses, asked + timeout, trust
        try:
            # Only a long try is worth a thread, which lets closing the engine end the wait.
            if timeout > FIRST_TRY:
                message = deadline.wait_for(_handshake.ask, *arguments)
            else:
                message = _handshake.ask(*arguments)
        except Gone:
            raise
        except (PeerLost, Timeout) as error:
            if getattr(error.__context__, "errno", None) in _NO_ROUTE:
                self._unrouted.add(location)
                if not self.reached and self._unrouted.issuperset(self._all):
                    raise
            # A late failure is our timeout, or the peer hanging up while this process was paused.
            elif time.monotonic() - asked < min(timeout, FIRST_TRY):
                raise
            if isinstance(error, Unreachable):
                self._current = (index + 1) % len(self._all)
                deadline.why = (
                    f"cannot connect to {join_address(*location)} ({error.__context__}): "
                    "its host is down or behind NAT, or a firewall drops that TCP port"
                )
            elif deadline.left() > 0:
                deadline.why = f"{join_address(*location)} takes connections, but does not answer"
            return None
        self.reached = True
        return Answer(self, message, asked, time.monotonic())
