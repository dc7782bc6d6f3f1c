"""The inside of a keeper: its clients, and when to exit. It need not run as a daemon."""

import logging
import math
import os
import signal
import socket
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

from softub._base import Error, LimitReached, peer_of
from softub._coord._connection import in_background
from softub._coord._envelope import Message, failure
from softub._coord._keeper import KEEPER
from softub._coord._unix import PacketConnection as Client

MAX_CLIENTS = 4096
# Seconds: for whoever started the keeper to connect, and between two checks whether to exit.
_FIRST_WAIT = 10.0
_CHECK_INTERVAL = 0.1
# Signals within this many seconds are one request: wrappers and service managers send several.
_SAME_REQUEST = 1.0

_log = logging.getLogger("softub")


class StopSignals:
    """Counts the requests to stop. It has handlers, without which process 1 would get none."""

    def __init__(self) -> None:
        self.count = 0
        self._counted_at = -math.inf
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # As under nohup.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _note(self, *_: object) -> None:
        if (now := time.monotonic()) > self._counted_at + _SAME_REQUEST:
            self.count, self._counted_at = self.count + 1, now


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

    def wind_down(self, hurry: bool) -> bool:
        """Called again and again after a signal, until it returns that the keeper may exit.

        hurry: there has been a second signal.
        """
        return True

    def close(self) -> None:  # noqa: B027
        """The keeper is exiting, because it is empty or on SIGTERM. It still has its name."""


def serve(listener: socket.socket, service: Service, signals: StopSignals) -> None:
    """Return once the service is empty and has no client, or has wound down after a signal."""
    clients: set[Client] = set()
    listener.settimeout(_CHECK_INTERVAL)
    needed_until = time.monotonic() + _FIRST_WAIT
    while not (signals.count and service.wind_down(signals.count > 1)):
        try:
            admitted = _admit(listener.accept()[0], service, clients)
        except TimeoutError:
            admitted = False
        except OSError as error:
            # Out of descriptors, until a client leaves.
            _log.warning("could not accept a client: %s", error)
            time.sleep(_CHECK_INTERVAL)
            continue
        if admitted or clients or not service.is_empty():
            needed_until = time.monotonic() + service.linger
        elif time.monotonic() >= needed_until:
            return


def _admit(accepted: socket.socket, service: Service, clients: set[Client]) -> bool:
    client = Client(accepted, KEEPER, "the client", calling=False, timeout=math.inf)
    client.pid, uid = peer_of(accepted)
    if uid == os.geteuid():
        if len(clients) < MAX_CLIENTS:
            clients.add(client)
            with suppress(RuntimeError):  # there is no thread to be had
                in_background(_serve_client, client, service, clients)
                return True
            clients.remove(client)
        full = LimitReached(f"the keeper has {len(clients):,} clients and takes no more")
        _log.warning("refused process %d: %s", client.pid, full)
        with suppress(Error):
            client.send(failure(full))
    client.close()
    return False


def _serve_client(client: Client, service: Service, clients: set[Client]) -> None:
    try:
        with suppress(Error):
            client.send({"pid": os.getpid()})
            while True:
                client.answer(partial(service.handle, client))
        service.leave(client)
    finally:
        client.close()
        clients.remove(client)
