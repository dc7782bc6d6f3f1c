"""The inside of a keeper: its clients, and when to exit. It need not run as a daemon."""

import math
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

from softub._base import Error, LimitReached, peer_of
from softub._coord._connection import Server
from softub._coord._envelope import Message, failure
from softub._coord._keeper import KEEPER
from softub._coord._unix import PacketConnection as Client

MAX_CLIENTS = 4096
# Seconds: for whoever started the keeper to connect, and between two checks whether to exit.
_FIRST_WAIT = 10.0
_CHECK_EVERY = 0.1


class Service(ABC):
    """What a keeper holds. Each client has a thread, so a service locks what they share."""

    # The seconds for which an empty keeper waits for another client.
    linger = 0.0

    @abstractmethod
    def handle(self, client: Client, request: Message) -> Message:
        """Answer `request["op"]`. What is raised reaches the client."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Whether nothing would be lost by exiting. It is asked only while there is no client."""

    def leave(self, client: Client) -> None:  # noqa: B027
        """Every process that had the client's end has closed it, or died."""

    def close(self) -> None:  # noqa: B027
        """The keeper is exiting, because it is empty or on SIGTERM. It still has its name."""


def serve(listener: socket.socket, service: Service, stopping: threading.Event) -> None:
    """Return once the service is empty and has no client, or `stopping` is set."""
    needed_until = time.monotonic() + _FIRST_WAIT

    def serve_client(connected: socket.socket) -> None:
        nonlocal needed_until
        client = Client(connected, KEEPER, "the client", calling=False, timeout=math.inf)
        client.pid, uid = peer_of(connected)
        if uid != os.geteuid():
            return
        if len(server.clients) > MAX_CLIENTS:
            client.send(failure(LimitReached(f"the keeper takes {MAX_CLIENTS:,} clients at most")))
            return
        with suppress(Error):
            client.send({"pid": os.getpid()})
            while True:
                client.answer(partial(service.handle, client))
        service.leave(client)
        needed_until = time.monotonic() + service.linger

    listener.settimeout(_CHECK_EVERY)
    # One more place, from which to refuse.
    server = Server(listener, serve_client, MAX_CLIENTS + 1)
    while not stopping.is_set():
        server.accept(stopping)
        if server.clients:
            continue
        if not service.is_empty():
            needed_until = time.monotonic() + service.linger
        elif time.monotonic() >= needed_until:
            return
