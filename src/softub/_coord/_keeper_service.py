"""The inside of a keeper: its clients, their threads, and when to exit."""

import os
import select
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from softub._base import LimitReached
from softub._coord import _keeper
from softub._coord._keeper import Message

MAX_CLIENTS = 4096
# Seconds between two calls of `tick`.
_LOOK_EVERY = 0.1


class Client:
    """One connection. It lasts until every process that has the other end has closed it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.pid, self.uid = _keeper.peer_of(connection)

    def has_left(self) -> bool:
        """True as soon as it has hung up, which may be before `Service.leave` is called."""
        poll = select.poll()
        with suppress(ValueError):
            poll.register(self.socket, select.POLLRDHUP)
            return bool(poll.poll(0))
        return True


class Answer(NamedTuple):
    """An answer with descriptors, which are closed once they are sent."""

    message: Message
    fds: Sequence[int] = ()


class Service(ABC):
    """What a keeper holds. Each client has a thread, so a service locks what they share."""

    # The seconds for which an empty keeper waits for another client.
    linger = 0.0

    @abstractmethod
    def handle(self, client: Client, request: Message, fds: list[int]) -> Message | Answer:
        """Answer `request["op"]`. What is raised reaches the client. What stays in `fds` closes."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Whether nothing would be lost by exiting. It is asked only while there is no client."""

    def leave(self, client: Client) -> None:  # noqa: B027
        """The client has closed its connection, or died."""

    def tick(self) -> None:  # noqa: B027
        """Called about ten times a second, on the thread that admits clients."""

    def close(self) -> None:  # noqa: B027
        """The keeper is exiting, because it is empty or on SIGTERM. It still has its name."""


def serve(listener: socket.socket, service: Service, stopping: threading.Event) -> None:
    clients: set[Client] = set()
    listener.settimeout(_LOOK_EVERY)
    # Whoever started it has yet to connect.
    needed_until = time.monotonic() + _keeper.PATIENCE / 3
    next_tick = 0.0
    while not stopping.is_set():
        try:
            client = Client(listener.accept()[0])
        except TimeoutError:
            if clients or not service.is_empty():
                needed_until = time.monotonic() + service.linger
            elif time.monotonic() >= needed_until:
                return
        except OSError:
            # Out of descriptors, until a client leaves.
            time.sleep(_LOOK_EVERY)
        else:
            if _admit(client, service, clients):
                needed_until = time.monotonic() + service.linger
        if time.monotonic() >= next_tick:
            service.tick()
            next_tick = time.monotonic() + _LOOK_EVERY


def _admit(client: Client, service: Service, clients: set[Client]) -> bool:
    if client.uid == os.geteuid():
        if len(clients) < MAX_CLIENTS:
            clients.add(client)
            with suppress(RuntimeError):
                arguments = (client, service, clients)
                threading.Thread(target=_attend, args=arguments, daemon=True).start()
                return True
            clients.remove(client)
        full = LimitReached(f"the keeper has {len(clients):,} clients and takes no more")
        with suppress(OSError):
            _keeper.send(client.socket, _keeper.failure(full))
    client.socket.close()
    return False


def _attend(client: Client, service: Service, clients: set[Client]) -> None:
    try:
        with suppress(OSError):
            _keeper.send(client.socket, {"pid": os.getpid()})
            while True:
                try:
                    _answer(client, service)
                except ConnectionError:
                    if client.has_left():
                        break
                    _keeper.send(client.socket, _keeper.failure(ValueError("an empty request")))
                except Exception as error:
                    _keeper.send(client.socket, _keeper.failure(error))
        service.leave(client)
    finally:
        client.socket.close()
        clients.remove(client)


def _answer(client: Client, service: Service) -> None:
    request, fds = _keeper.receive(client.socket)
    try:
        answer = service.handle(client, request, fds)
    finally:
        _keeper.close_all(fds)
    message, given = answer if isinstance(answer, Answer) else Answer(answer)
    try:
        _keeper.send(client.socket, message, given)
    finally:
        _keeper.close_all(given)
