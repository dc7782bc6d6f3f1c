"""A part's socket, where each client says one thing and gets one answer."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from softub._base import InvalidSetting
from softub.fabric._live import _wire

# Clients that have yet to speak. One more turns the oldest away, so they cannot crowd others out.
MAX_SILENT = 128
MAX_CLIENTS = 512
# The seconds that a client has to speak, and again to take its answer.
_PATIENCE = 10.0
_PIECE = 32 << 10

# Takes a client's message, and returns the answer if it has not passed the socket on.
Serve = Callable[[socket.socket, bytes], Awaitable[bytes | None]]


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind(_wire.address_of(name))
    except OSError as error:
        listener.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise InvalidSetting(
            f"a fabric named {name!r} is running on this host already; choose another name, or "
            f"stop it with `softub fabric down --name {name}`"
        ) from None
    listener.listen(MAX_CLIENTS)
    listener.setblocking(False)
    return listener


async def attend(listener: socket.socket, serve: Serve) -> None:
    """Serve clients side by side, until cancelled."""
    loop = asyncio.get_running_loop()
    silent: dict[socket.socket, None] = {}
    places = asyncio.Semaphore(MAX_CLIENTS)

    async def visit(client: socket.socket) -> None:
        with client, suppress(OSError):
            try:
                async with asyncio.timeout(_PATIENCE):
                    message = await loop.sock_recv(client, _wire.MAX_REQUEST)
            finally:
                silent.pop(client, None)
            if message and (answer := await serve(client, message)):
                async with asyncio.timeout(_PATIENCE):
                    for start in range(0, len(answer), _PIECE):
                        await loop.sock_sendall(client, answer[start : start + _PIECE])

    # Not a TaskGroup: whatever goes wrong with one client must not end the part.
    visits: set[asyncio.Task[None]] = set()

    def leave(task: asyncio.Task[None]) -> None:
        visits.remove(task)
        places.release()

    while True:
        try:
            client, _ = await loop.sock_accept(listener)
        except OSError:
            # Out of descriptors, until a client or a device leaves.
            await asyncio.sleep(0.1)
            continue
        if not _wire.is_same_user(client):
            client.close()
            continue
        await places.acquire()
        if len(silent) == MAX_SILENT:
            oldest = next(iter(silent))
            del silent[oldest]
            oldest.shutdown(socket.SHUT_RDWR)
        silent[client] = None
        task = asyncio.create_task(visit(client))
        visits.add(task)
        task.add_done_callback(leave)
        # Accepting does not yield while clients queue, and this one may have spoken.
        await asyncio.sleep(0)
