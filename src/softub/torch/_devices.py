"""The devices that a process's groups and checkpoints share."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from softub._core import Device
from softub._core import open as open_device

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
                    _open.pop(address).close()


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
