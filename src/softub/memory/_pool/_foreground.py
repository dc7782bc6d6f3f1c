"""A lender in this process, for a service manager to run."""

import logging
import os
import socket
from contextlib import ExitStack, closing
from pathlib import Path

from softub._base import InvalidSetting, Resource
from softub._coord import StopSignals, logged, serve, start_logging
from softub.memory._pool import _lending
from softub.memory._pool._pool import Pool
from softub.memory._pool._records._devices import checked_device
from softub.memory._pool._service import Lending

# Exit statuses. 2 is the command line's.
_FAILED, _LOST_DATA = 1, 3


class ForegroundLender(Resource):
    """It takes over the process's logging and signals, and has joined the pool once it is made.

    It needs `pool` only until then.
    """

    def __init__(
        self,
        pool: Pool,
        size: str,
        name: str | None,
        device: str,
        port: int | None,
        ready_file: Path | None,
    ) -> None:
        order = _lending.order(pool._health, size, name, checked_device(device), port)
        start_logging(logging.StreamHandler(), logging.INFO)
        self.name = order.name
        self._ready_file = ready_file
        with ExitStack() as stack:
            self._listener = stack.enter_context(order.claim_keeper(pool._health))
            if ready_file:
                _check_unused(ready_file)
            self._service = stack.enter_context(closing(Lending(order.device, self._on_stop)))
            self._signals = StopSignals()
            self._service.start(order.request)
            stack.callback(self._on_stop)
            if ready_file:
                ready_file.touch()
            _notify("READY=1")
            self._resources = stack.pop_all()

    def run(self) -> int:
        """Serve until the lender has ended, and return the exit status."""
        serve(self._listener, self._service, self._signals)
        if self._service.abandoned:
            return _LOST_DATA
        return _FAILED if self._service.has_failed else 0

    def close(self) -> None:
        self._resources.close()

    def _on_stop(self) -> None:
        _notify("STOPPING=1")
        if self._ready_file:
            with logged("remove the ready file", OSError):
                self._ready_file.unlink(missing_ok=True)


def _check_unused(ready_file: Path) -> None:
    """Remove the file of a lender that was killed, and nothing that has data."""
    if ready_file.exists() and not (ready_file.is_file() and ready_file.stat().st_size == 0):
        raise InvalidSetting(f"--ready-file {ready_file} is not an empty file; choose another")
    if not os.access(ready_file.parent, os.W_OK):
        raise InvalidSetting(f"--ready-file {ready_file}: its folder is missing or read-only")
    ready_file.unlink(missing_ok=True)


def _notify(state: str) -> None:
    """Tell systemd, as sd_notify(3) does."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with logged("notify systemd", OSError), socket.socket(socket.AF_UNIX, kind) as manager:
            manager.sendto(state.encode(), f"\0{address[1:]}" if address[0] == "@" else address)
