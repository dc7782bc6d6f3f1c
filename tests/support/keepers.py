"""Keepers of a test's own."""

import os
import secrets
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from support.processes import MAX_WAIT

from softub._coord import _keeper
from softub._core import _native


def names(pid="self"):
    """This namespace's keepers that listen in the network namespace of `pid`."""
    prefix = "@" + _keeper.address_of("")[1:]
    paths = (line.split()[-1] for line in Path(f"/proc/{pid}/net/unix").read_text().splitlines())
    return sorted({path.removeprefix(prefix) for path in paths if path.startswith(prefix)})


def end(pid, number=signal.SIGTERM):
    """Signal a keeper, and wait until it has gone."""
    with suppress(ProcessLookupError), open(_native.pidfd_open(pid)) as process:
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)
        assert select.select([process], [], [], MAX_WAIT)[0], f"keeper {pid} does not exit"


def end_all():
    """End this namespace's keepers in the caller's network namespace."""
    signals = {}
    for name in names():
        if connection := _keeper.find(name):
            with connection:
                # On SIGTERM, a lender would first hand its data over.
                is_lender = name.startswith("lender-")
                signals[connection.pid] = signal.SIGKILL if is_lender else signal.SIGTERM
    # Together, since each takes a moment to notice.
    with ThreadPoolExecutor() as threads:
        list(threads.map(end, signals, signals.values()))


@contextmanager
def private_keepers():
    """Sets SOFTUB_KEEPER to a new name, and ends the keepers that are left under it."""
    name = f"test-{secrets.token_hex(6)}"
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as state,
        mock.patch.dict(os.environ, SOFTUB_KEEPER=name, XDG_STATE_HOME=state),
    ):
        try:
            yield
        finally:
            end_all()
