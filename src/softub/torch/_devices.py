"""The devices that a process's groups and checkpoints share."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from softub._base import Closed, Timeout
from softub._core import Device
from softub._core import open as open_device

# The group's Timeout, which says who kept it waiting, comes this long before its peer is given up.
_MARGIN = 10.0
# The most that a device's timeout can be set to.
_DAY = 24 * 3600.0

_lock = threading.RLock()
_open: dict[str | None, Device] = {}
_users: Counter[str | None] = Counter()


@contextmanager
def shared(address: str | None) -> Iterator[Device]:
    """The device at `address`, or with None the one that the environment describes."""
    with _lock:
        if address not in _open:
            _open[address] = open_device(address=address)
        _users[address] += 1
        device = _open[address]
    try:
        yield device
    finally:
        with _lock:
            if _open.get(address) is device:
                _users[address] -= 1
                if not _users[address]:
                    # A rank that is stopped in mid-copy is no reason to fail here.
                    with suppress(Timeout):
                        _open.pop(address).close()


def outlast(device: Device, seconds: float) -> None:
    """Have it give no peer up within a timeout of torch's, unless SOFTUB_TIMEOUT says when to."""
    if not os.environ.get("SOFTUB_TIMEOUT", "").strip():
        with suppress(Closed):
            device._native.extend_timeout(min(seconds + _MARGIN, _DAY))


def routable_address() -> str | None:
    """The address that a group across hosts has found for this one, if any."""
    with _lock:
        return next(filter(None, _open), None)


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()
    _users.clear()


os.register_at_fork(after_in_child=_forget)
