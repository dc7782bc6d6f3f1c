"""A peer process on this host, which never outlives the command."""

import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from softub.cli._channel import Channel
from softub.cli._failure import EXPECTED


@contextmanager
def start(
    module: str, name: str, env: dict[str, str] | None = None
) -> Iterator[tuple[Channel, int]]:
    """Run `module`, which calls `serve`. Gives the channel to it, and its pid."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            # -P keeps files in the working directory from shadowing modules. In a group of its
            # own the child never sees Ctrl-C, so only this process reports it.
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=env,
                process_group=0,
            )
        try:
            yield Channel(ours, name), child.pid
        finally:
            # A device leaves nothing to clean up, and this also ends a child that is stopped.
            child.kill()
            child.wait()


def serve(work: Callable[[Channel], object]) -> None:
    """The child's side. If the parent is killed, the channel closes and ends `work`."""
    channel = Channel(socket.socket(fileno=0), "the parent process")
    try:
        with channel.sharing_failures():
            work(channel)
    except EXPECTED:
        sys.exit(1)
