"""Keepers: per-user processes that hold what must outlive its creator.

A keeper serves one `Service` on an abstract Unix socket. It is started by whoever first needs it,
and exits when its service is empty and it has no client. Each packet is a JSON object, which may
carry descriptors. The keeper speaks first, so a client knows that it has been counted.
"""

import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from softub._base import Closed, Error, InvalidSetting, LimitReached, PeerLost, Timeout

VERSION = 1
MAX_MESSAGE = 128 << 10
MAX_DESCRIPTORS = 16
# The seconds that a keeper has to start, and by default to answer.
PATIENCE = 30.0

Message = dict[str, Any]

_CREDENTIALS = struct.Struct("iII")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LONGEST_ADDRESS = 107


def namespace() -> str:
    """SOFTUB_KEEPER, which keeps one set of keepers apart from another. It is a safe file name."""
    name = os.environ.get("SOFTUB_KEEPER") or "default"
    if not _NAME.fullmatch(name) or len(name) > 32:
        raise InvalidSetting(f"SOFTUB_KEEPER={name!r}: use up to 32 letters, digits, _, . and -")
    return name


def address_of(name: str) -> str:
    """C programs make the same address, in native/abi/obmm/keeper.c."""
    address = f"softub-keeper-{os.geteuid()}-{namespace()}/{name}"
    if len(address.encode()) > _LONGEST_ADDRESS:
        raise InvalidSetting(f"the name {name!r} is too long for a keeper; choose a shorter one")
    return f"\0{address}"


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and the uid at the other end."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(peer)
    return pid, uid


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def send(connection: socket.socket, message: Mapping[str, Any], fds: Sequence[int] = ()) -> None:
    data = json.dumps({"softub": VERSION, **message}, separators=(",", ":")).encode()
    if len(data) > MAX_MESSAGE or len(fds) > MAX_DESCRIPTORS:
        raise LimitReached(
            f"a keeper's message holds {MAX_MESSAGE:,} bytes and {MAX_DESCRIPTORS} descriptors, "
            f"and this one has {len(data):,} and {len(fds)}; ask for less at a time"
        )
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    connection.sendmsg([data], rights if fds else [], socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, list[int]]:
    """The caller owns the descriptors. The end of the connection raises ConnectionError."""
    room = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
    data, rights, flags, _ = connection.recvmsg(MAX_MESSAGE, room, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, packed in rights for (fd,) in struct.iter_unpack("i", packed)]
    try:
        if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
            raise LimitReached("a keeper's message was cut short; raise `ulimit -n`")
        return _decode(data), fds
    except BaseException:
        close_all(fds)
        raise


def _decode(data: bytes) -> Message:
    if not data:
        raise ConnectionResetError
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or "softub" not in message:
        raise InvalidSetting("that is not a message of a softub keeper")
    if (version := message.pop("softub")) != VERSION:
        raise InvalidSetting(
            f"a keeper's message has version {version!r:.20}, and this softub speaks version "
            f"{VERSION}; use one softub throughout, or set SOFTUB_KEEPER to a new name"
        )
    return message


def failure(error: Exception) -> Message:
    """For `checked` to raise again."""
    if isinstance(error, Error) or type(error) is ValueError:
        return {"error": type(error).__name__, "message": str(error)}
    return {"error": "Error", "message": f"the keeper failed with {error!r}"}


def checked(answer: Message) -> Message:
    if "error" not in answer:
        return answer
    kinds: dict[str, type[Exception]] = {
        kind.__name__: kind for kind in (*Error.__subclasses__(), ValueError)
    }
    raise kinds.get(answer["error"], Error)(answer["message"])


class Connection:
    """A client's line to a keeper. Threads may share it, and their calls take turns."""

    def __init__(self, name: str, connection: socket.socket, pid: int) -> None:
        self.name = name
        self.pid = pid
        self._socket = connection
        self._turn = threading.Lock()
        self._opener = os.getpid()

    def call(self, op: str, /, **fields: Any) -> Message:
        """Make a request that carries no descriptors, and raise what the service raised."""
        answer, fds = self.exchange({"op": op, **fields})
        close_all(fds)
        return answer

    def exchange(
        self, request: Mapping[str, Any], fds: Sequence[int] = (), timeout: float | None = PATIENCE
    ) -> tuple[Message, list[int]]:
        """The caller keeps the descriptors that it sends, and owns those that come back."""
        what = f"{request.get('op')} at the keeper {self.name!r}"
        if os.getpid() != self._opener:
            raise Closed(f"{what}: the connection was inherited through fork(); open another")
        with self._turn:
            if self._socket.fileno() < 0:
                raise Closed(f"{what}: the connection is closed; open another")
            self._socket.settimeout(timeout)
            try:
                send(self._socket, request, fds)
                try:
                    answer, given = receive(self._socket)
                except BaseException:
                    # A late answer would be taken for the next request's.
                    self._socket.close()
                    raise
            except TimeoutError:
                raise Timeout(f"{what}: no answer in {timeout:g} s; see pid {self.pid}") from None
            except ConnectionError:
                raise PeerLost(f"{what}: it has exited, and what it held is gone") from None
        return checked(answer), given

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def find(name: str) -> Connection | None:
    """Connect to a keeper, if it runs."""
    address = address_of(name)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(PATIENCE)
        connection.connect(address)
        if peer_of(connection)[1] != os.geteuid():
            raise InvalidSetting(
                f"another user holds the name of the keeper {name!r}; "
                "set SOFTUB_KEEPER to a new name"
            )
        return Connection(name, connection, checked(receive(connection)[0])["pid"])
    except BaseException as error:
        connection.close()
        if isinstance(error, ConnectionError):
            return None
        if isinstance(error, TimeoutError | BlockingIOError):
            raise Timeout(f"the keeper {name!r} does not answer; is it stopped?") from None
        raise


def connect(name: str, service: str, /, **arguments: Any) -> Connection:
    """Connect to a keeper, starting it if need be. Several processes may do so at once.

    service: "module:Class". A new keeper calls it with `arguments`, in this process's environment.
    """
    deadline = time.monotonic() + PATIENCE
    # The one that was started may lose the name to another, which may then exit.
    while (connection := find(name)) is None:
        # -P keeps files in the working directory from shadowing modules.
        command = [sys.executable, "-P", "-m", f"{__package__}._keeper_main", name, service]
        try:
            started = subprocess.run(
                command,
                input=json.dumps(arguments).encode(),
                capture_output=True,
                timeout=deadline - time.monotonic(),
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Timeout(
                f"the keeper {name!r} did not start in {PATIENCE:g} s; check the load on this host"
            ) from None
        if started.returncode != 0:
            if started.stdout:
                checked(_decode(started.stdout))
            raise Error(f"the keeper {name!r} died at its start: {started.stderr.decode()[-2000:]}")
    return connection
