"""A part's socket, where each client sends one request and gets one answer."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from softub._base import InvalidSetting
from softub._coord import Message, answer_timeout, is_same_user, listen
from softub.fabric._live._protocol import FABRIC, address_of

# Clients that have sent nothing yet. One more evicts the oldest, so they cannot crowd others out.
MAX_SILENT = 128
MAX_CLIENTS = 512
_PIECE = 32 << 10


def claim_name(name: str) -> socket.socket:
    if (listener := listen(address_of(name), MAX_CLIENTS)) is None:
        raise InvalidSetting(
            f"a fabric named {name!r} is running on this host already; choose another name, or "
            f"stop it with `softub fabric down --name {name}`"
        )
    listener.setblocking(False)
    return listener


async def answer(client: socket.socket, message: Message) -> None:
    """As one line, which may take several packets."""
    line = f"{FABRIC.encode(message)}\n".encode()
    async with asyncio.timeout(answer_timeout()):
        for start in range(0, len(line), _PIECE):
            await asyncio.get_running_loop().sock_sendall(client, line[start : start + _PIECE])


async def accept_clients(
    listener: socket.socket, serve: Callable[[socket.socket, bytes], Awaitable[None]]
) -> None:
    """Serve clients side by side, until cancelled."""
    loop = asyncio.get_running_loop()
    silent: dict[socket.socket, None] = {}
    places = asyncio.Semaphore(MAX_CLIENTS)

    async def serve_one(client: socket.socket) -> None:
        with client, suppress(OSError):
            try:
                async with asyncio.timeout(answer_timeout()):
                    message = await loop.sock_recv(client, FABRIC.max_request + 1)
            finally:
                silent.pop(client, None)
            if message:
                await serve(client, message)

    # Not a TaskGroup: whatever goes wrong with one client must not end the part.
    tasks: set[asyncio.Task[None]] = set()

    def leave(task: asyncio.Task[None]) -> None:
        tasks.remove(task)
        places.release()

    while True:
        try:
            client, _ = await loop.sock_accept(listener)
        except OSError:
            # Out of descriptors, until a client or a device leaves.
            await asyncio.sleep(0.1)
            continue
        if not is_same_user(client):
            client.close()
            continue
        await places.acquire()
        if len(silent) == MAX_SILENT:
            oldest = next(iter(silent))
            del silent[oldest]
            oldest.shutdown(socket.SHUT_RDWR)
        silent[client] = None
        task = asyncio.create_task(serve_one(client))
        tasks.add(task)
        task.add_done_callback(leave)
        # Accepting does not yield while clients queue, and this one's request may have arrived.
        await asyncio.sleep(0)
