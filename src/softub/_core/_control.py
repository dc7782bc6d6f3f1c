"""Reaching the devices of running processes. native/device/observers has the other end."""

import os
import re
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from softub._base import Error, peer_of

REFUSED = b"refused"
_MAX_ANSWER = 128 << 10
# Well below the usual limit on descriptors.
_AT_ONCE = 256


class Answer(NamedTuple):
    socket: str
    # None if the socket's backlog is full.
    pid: int | None
    # None if it did not answer in time.
    text: bytes | None

    @property
    def eid(self) -> int:
        return int(self.socket.split("/")[1], 16)


def listeners(prefix: str, folder: Path = Path("/proc/thread-self")) -> dict[str, int]:
    """The inodes of the listening abstract sockets whose names start with `prefix`."""
    row = rf"^\S+ \S+ \S+ 00010000 \S+ \S+ +(\d+) @({re.escape(prefix)}[!-~]+)$"
    table = (folder / "net/unix").read_text("latin-1")
    return {name: int(inode) for inode, name in re.findall(row, table, re.M)}


def device_sockets(folder: Path = Path("/proc/thread-self")) -> dict[str, int]:
    """The control sockets of this user's devices, in the network namespace of `folder`."""
    found = listeners(f"softub-control-{os.geteuid()}/", folder)
    return {name: n for name, n in found.items() if re.fullmatch(r"[^/]+/[0-9a-f]{32}/\w+", name)}


def sockets_of(pid: int) -> list[str]:
    process = Path("/proc", str(pid))
    files = set()
    try:
        for descriptor in (process / "fd").iterdir():
            with suppress(FileNotFoundError):
                files.add(os.readlink(descriptor))
        names = [name for name, n in device_sockets(process).items() if f"socket:[{n}]" in files]
        if names and os.readlink(process / "ns/net") != os.readlink("/proc/thread-self/ns/net"):
            raise Error(
                f"process {pid} is in another network namespace; enter it first, as with "
                f"`nsenter --net --target {pid}`"
            )
    except (FileNotFoundError, ProcessLookupError):
        raise Error(f"there is no process {pid}") from None
    except PermissionError:
        raise Error(f"process {pid} has exited or belongs to another user") from None
    return sorted(names)


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    try:
        return bool(re.search(rb"\nState:\t[Tt]", Path(f"/proc/{pid}/status").read_bytes()))
    except OSError:
        return False


def ask(names: Sequence[str], request: bytes, seconds: float) -> list[Answer]:
    """Query the sockets concurrently. Closed devices and other users' sockets are left out."""
    batches = (names[start : start + _AT_ONCE] for start in range(0, len(names), _AT_ONCE))
    return [answer for batch in batches for answer in _ask(batch, request, seconds)]


def _ask(names: Sequence[str], request: bytes, seconds: float) -> list[Answer]:
    answers: dict[str, Answer] = {}
    waiting: dict[int, tuple[str, socket.socket]] = {}
    poller = select.poll()
    with ExitStack() as stack:
        for name in names:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            connection = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            try:
                connection.connect(f"\0{name}")
                pid, uid = peer_of(connection)
                if uid != os.geteuid():
                    continue
                # There is no point in waiting for one that is stopped.
                if not is_stopped(pid):
                    connection.send(request)
                    waiting[connection.fileno()] = name, connection
                    poller.register(connection, select.POLLIN)
                answers[name] = Answer(name, pid, None)
            except BlockingIOError:
                answers[name] = Answer(name, None, None)
            except ConnectionError:
                continue
        deadline = time.monotonic() + seconds
        while waiting and (ready := poller.poll(max(0, deadline - time.monotonic()) * 1000)):
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                name, connection = waiting.pop(descriptor)
                asked = answers.pop(name)
                with suppress(ConnectionError):
                    if text := connection.recv(_MAX_ANSWER):
                        answers[name] = asked._replace(text=text)
    return [answers[name] for name in names if name in answers]
