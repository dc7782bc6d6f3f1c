"""Daemons' abstract Unix sockets. Any user can reach or take such a name, so both ends check."""

import errno
import math
import os
import resource
import select
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from softub._base import InvalidSetting, LimitReached, Timeout, peer_of
from softub._coord._connection import Connection
from softub._coord._envelope import Message

MAX_DESCRIPTORS = 16


def listen(address: str, backlog: int) -> socket.socket | None:
    """Take a daemon's name, unless another process has it."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    listener.listen(backlog)
    # Each client takes a descriptor.
    with suppress(OSError, ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return listener


def find_daemon(address: str, name: str, if_taken: str, timeout: float) -> socket.socket | None:
    """Connect to a daemon of this user's, if it runs. `if_taken` is advice for the error."""
    deadline = time.monotonic() + timeout
    with ExitStack() as on_failure:
        kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX, kind))
        # EAGAIN: its queue of clients is full.
        while (code := connection.connect_ex(address)) == errno.EAGAIN:
            if time.monotonic() > deadline:
                raise Timeout(f"{name} takes no connection; check that it is not stopped")
            time.sleep(0.01)
        if code:
            return None
        if not is_same_user(connection):
            raise InvalidSetting(f"{name} is another user's; {if_taken}")
        on_failure.pop_all()
    return connection


def is_same_user(connection: socket.socket) -> bool:
    return peer_of(connection)[1] == os.geteuid()


class PacketConnection(Connection):
    """One message to a packet. An answer may give descriptors away, in its "fds"."""

    # The process at the other end.
    pid: int

    def has_left(self) -> bool:
        """True as soon as the peer has hung up, even if messages are unread."""
        with suppress(ValueError):
            return self.is_ready(select.POLLRDHUP)
        return True

    def send(self, message: Mapping[str, Any]) -> None:
        fields = dict(message)
        fds = fields.pop("fds", ())
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        try:
            data = self._envelope.encode(fields).encode()
            self.socket.sendmsg([data], rights if fds else [], socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._end(error) from None
        finally:
            for fd in fds:
                os.close(fd)

    def poll(self, timeout: float) -> Message | None:
        if timeout < math.inf and not self.is_ready(select.POLLIN, timeout):
            return None
        room = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS) if self._calling else 0
        try:
            data, rights, flags, _ = self.socket.recvmsg(self._limit, room, socket.MSG_CMSG_CLOEXEC)
        except OSError as error:
            raise self._end(error) from None
        if not data and self.has_left():
            raise self._end()
        fds = [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed)]
        with ExitStack() as on_failure:
            for fd in fds:
                on_failure.callback(os.close, fd)
            if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
                raise LimitReached(
                    f"{self.peer} sent over {self._limit:,} bytes, or more descriptors than this "
                    "end takes; send less, or raise `ulimit -n`"
                )
            message = self._envelope.decode(data, self.peer)
            on_failure.pop_all()
        return message | {"fds": fds}
