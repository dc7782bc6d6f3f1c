"""Notifications, which arrive at most once, and never after their sender has reported failure.

A request echoes a recent stamp of the receiver's clock, and is refused once that is too old. So
the sender knows when an unanswered request can arrive no more. An id makes it safe to repeat.
"""

import math
import secrets
import threading
import time
from collections import OrderedDict
from typing import TypeAlias

from softub._base import LimitReached, PeerLost
from softub._coord import Gone, Message
from softub.transfer._deadlines import FIRST_TRY, Deadline
from softub.transfer._endpoints import Endpoint
from softub.transfer._errors import HandshakeFailed

# Its name and its text.
Notification: TypeAlias = tuple[str, str]

_MAX_CHARACTERS = 65_536
ID_LENGTH = 16
_MAX_UNREAD = 65_536
_MAX_UNREAD_CHARACTERS = 64 << 20
_MAX_IDS = 65_536
# The two clocks may run at slightly different rates.
_MARGIN = 0.05


def check_size(notification: Notification) -> None:
    if sum(map(len, notification)) > _MAX_CHARACTERS:
        raise LimitReached(f"a notification has at most {_MAX_CHARACTERS:,} characters")


def send(endpoint: Endpoint, notification: Notification, deadline: Deadline) -> None:
    request: Message = {
        "op": "notify",
        "instance": endpoint.instance,
        "id": secrets.token_hex(ID_LENGTH // 2),
        "notify": notification,
    }
    # Until when, by our clock, a request that we have sent may still be accepted.
    live_until = 0.0
    try:
        for timeout in deadline.tries():
            is_stale = time.monotonic() - endpoint.stamp[1] > FIRST_TRY / 2
            if is_stale and endpoint.try_asking({"op": "probe"}, timeout, deadline) is None:
                continue
            stamp, heard = endpoint.stamp
            request.setdefault("first", stamp)
            request["until"] = stamp + timeout
            earlier, live_until = live_until, max(live_until, heard + timeout + _MARGIN)
            try:
                answer = endpoint.try_asking(request, timeout, deadline)
            except (LimitReached, HandshakeFailed):
                live_until = earlier  # it has refused this one
                raise
            except Gone:
                raise
            except PeerLost:
                continue  # it has hung up, and the next try tells whether it has ended
            if answer is not None and answer.message.get("kept"):
                return
    except Gone:
        raise
    except BaseException:
        time.sleep(max(live_until - time.monotonic(), 0))
        raise


class Inbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unread: list[Notification] = []
        self._characters = 0
        # When each of the latest came, by its id, and when the last one that has been dropped did.
        self._came: OrderedDict[str, float] = OrderedDict()
        self._forgotten = -math.inf

    def keep(self, notification: Notification, its_id: str, first: float, until: float) -> bool:
        """False if it is too late. `first` is the stamp of the sender's first try."""
        with self._lock:
            if its_id in self._came:
                return True
            if (now := time.monotonic()) > until:
                return False
            if first <= self._forgotten:
                raise HandshakeFailed("it can no longer tell whether that notification has come")
            characters = self._characters + sum(map(len, notification))
            if len(self._unread) >= _MAX_UNREAD or characters > _MAX_UNREAD_CHARACTERS:
                raise LimitReached("too many notifications are unread; call get_notifies there")
            self._unread.append(notification)
            self._characters = characters
            self._came[its_id] = now
            if len(self._came) > _MAX_IDS:
                self._forgotten = self._came.popitem(last=False)[1]
        return True

    def take(self) -> list[Notification]:
        with self._lock:
            taken, self._unread, self._characters = self._unread, [], 0
        return taken
