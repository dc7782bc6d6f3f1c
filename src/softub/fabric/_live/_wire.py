"""How a fabric's processes start and find each other. Messages are JSON objects, one to a line."""

import json
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from softub._base import Error, InvalidSetting

VERSION = 1
MAX_REQUEST = 64 << 10
MAX_MESSAGE = 64 << 20
# The seconds that a process has to start, or to take a message.
PATIENCE = 30.0

Message = dict[str, Any]

_CREDENTIALS = struct.Struct("iII")


def address_of(fabric: str) -> str:
    """Devices make the same address, in native/device/fabric/fabric_driver.cpp."""
    return f"\0softub-fabric-{os.geteuid()}-{fabric}"


def is_same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


def pid_of(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(peer)[0])


def encode(message: Mapping[str, Any]) -> bytes:
    return json.dumps({"softub": VERSION, **message}, separators=(",", ":")).encode() + b"\n"


def decode(data: bytes | bytearray | str) -> Message:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or "softub" not in message:
        raise InvalidSetting("that is not a message of a softub fabric")
    if (version := message.pop("softub")) != VERSION:
        raise InvalidSetting(
            f"a message has version {version!r:.20}, and this softub speaks version {VERSION}; "
            "run the fabric and its users with the same softub"
        )
    return message


def failure(error: Error) -> Message:
    """For `_requests.checked` to raise again."""
    return {"error": type(error).__name__, "message": str(error)}


class Line:
    """One end of a stream, for a process that may block. Its end raises ConnectionError."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.settimeout(PATIENCE)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._unread = bytearray()

    def send(self, message: Mapping[str, Any]) -> None:
        self._socket.sendall(encode(message))

    def receive(self, timeout: float) -> Message | None:
        deadline = time.monotonic() + timeout
        while (end := self._unread.find(b"\n")) < 0:
            if not self._poll.poll(max(0.0, deadline - time.monotonic()) * 1000):
                return None
            data = self._socket.recv(1 << 16)
            if not data or len(self._unread) > MAX_MESSAGE:
                raise ConnectionResetError
            self._unread += data
        line = self._unread[:end]
        del self._unread[: end + 1]
        return decode(line)


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    socket: socket.socket


def spawn(module: str, **options: Any) -> Child:
    """Run a module of this package, with the other end of the socket as its standard input."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            # -P keeps files in the working directory from shadowing modules.
            command = [sys.executable, "-P", "-m", f"{__package__}.{module}"]
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, **options
            )
        except BaseException:
            ours.close()
            raise
    return Child(process, ours)
