"""Captures of a live part's ports. Each lasts as long as the connection that asked for it, so the
death of its owner ends it."""

import asyncio
import os
import select
import socket
from contextlib import suppress
from pathlib import Path

from softub._base import InvalidSetting, LimitReached, Timeout
from softub._capture import choose_ports, record_ports
from softub._coord import Message
from softub._core import _native
from softub.fabric._live._plan import Plan
from softub.fabric._live._server import answer

MAX_CAPTURES = 8


class Captures:
    """The part's side."""

    def __init__(self, plan: Plan, network: _native.Network) -> None:
        self._plan = plan
        self._network = network
        self._running = 0

    async def serve(self, client: socket.socket, command: Message) -> None:
        match command:
            case {"file": str(file), "limits": str(limits), "ports": list(patterns)}:
                ports = choose_ports(self._plan.topology, [*map(str, patterns)], self._plan.part)
            case _:
                raise InvalidSetting("a capture needs a file, limits and ports")
        if self._running == MAX_CAPTURES:
            raise LimitReached(f"capture: a part runs at most {MAX_CAPTURES} at once; stop one")
        # What a keyed fabric hides on the network must not come out in a file.
        conceal = bool(self._plan.key)
        capture = record_ports(self._network, Path(file), limits, ports, conceal=conceal)
        self._running += 1
        try:
            await answer(client, {})
            await asyncio.get_running_loop().sock_recv(client, 1)
        finally:
            self._running -= 1
            capture.close()


class LiveRecording:
    """The owner's side. The part closes its end once the file is complete."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._owner = os.getpid()

    @property
    def ended(self) -> bool:
        if self._connection.fileno() < 0:
            return True
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        return bool(poll.poll(0))

    def flush(self) -> None:
        """The part writes within milliseconds, unasked."""

    def close(self) -> None:
        if self._connection.fileno() < 0 or os.getpid() != self._owner:
            return
        with self._connection as connection, suppress(ConnectionError):
            # A forked child may hold the socket too, so closing it would not tell the part.
            connection.shutdown(socket.SHUT_WR)
            try:
                connection.recv(1)
            except TimeoutError:
                raise Timeout(
                    "capture: the fabric did not finish the file in time; check that its process "
                    "is not stopped"
                ) from None
