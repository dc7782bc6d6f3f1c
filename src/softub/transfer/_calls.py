"""One try of a handshake, which tells a peer that is silent from one that fails it."""

import errno
import time
from typing import NamedTuple

from softub._base import PeerLost, Timeout
from softub._coord import Gone, Location, Message
from softub._core import Trust
from softub.transfer import _handshake
from softub.transfer._deadlines import FIRST_TRY, Deadline

_LINK_IS_DOWN = errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN


class Answer(NamedTuple):
    location: Location
    message: Message
    # The peer wrote it between these two values of our `time.monotonic()`.
    asked: float
    heard: float


def try_asking(
    location: Location, request: Message, trust: Trust, timeout: float, deadline: Deadline
) -> Answer | None:
    """None if it is silent for `timeout`, or if its link is down."""
    asked = time.monotonic()
    arguments = location, request, asked + timeout, trust
    try:
        # Only a long try is worth a thread, which lets closing the engine end the wait.
        if timeout > FIRST_TRY:
            message = deadline.wait_for(_handshake.ask, *arguments)
        else:
            message = _handshake.ask(*arguments)
    except Gone:
        raise
    except (PeerLost, Timeout) as error:
        # A late failure is our timeout, or the peer hanging up while this process was paused.
        is_late = time.monotonic() - asked >= min(timeout, FIRST_TRY)
        if is_late or getattr(error.__context__, "errno", None) in _LINK_IS_DOWN:
            return None
        raise
    return Answer(location, message, asked, time.monotonic())
