"""An initialized engine: its devices, its place in the directory, and its answers to peers."""

import os
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from softub._base import Error, LimitReached
from softub._coord import Location, Message
from softub._core import Device, Plan
from softub._core import open as open_device
from softub.transfer import _directory, _handshake, _settings
from softub.transfer._batches import Batches
from softub.transfer._endpoints import Endpoints
from softub.transfer._errors import HandshakeFailed
from softub.transfer._managed import ManagedBuffers
from softub.transfer._mover import Mover, Transfer
from softub.transfer._regions import Regions

MAX_NOTIFY = 65_536
_MAX_UNREAD = 65_536
_MAX_UNREAD_CHARACTERS = 64 << 20
_PROBE_TIMEOUT = 5.0


class Node:
    def __init__(self, name: str, metadata: str, devices: str, options: Mapping[str, Any]) -> None:
        self.pid = os.getpid()
        self._settings = _settings.Settings.from_environment()
        self._instance = secrets.token_hex(8)
        self._lock = threading.Lock()
        self._unread: list[tuple[str, str]] = []
        self._unread_characters = 0

        named = metadata != _directory.P2P
        # Peers that go by a directory learn the address from it, so there a name can be anything.
        host = (named and _settings.given(options, "address")) or name
        address = _settings.resolve(host)
        _settings.check_trust(address, options)
        with ExitStack() as stack:
            self.device_names = _settings.device_names(devices)
            self.devices = [
                stack.enter_context(self._open(each, address, options))
                for each in self.device_names
            ]
            self._trust = self.devices[0]._trust
            self.regions = Regions(self.devices)
            self.managed = ManagedBuffers(self.regions)
            self.batches = Batches()

            listener = _handshake.listen(address, self._trust)
            stack.callback(listener.close)
            self.port = listener.location[1]
            self.name = name if named else f"{address}:{self.port}"
            listener.start(self._answer)

            locate = _directory.locate_directly
            if named:
                directory = _directory.Directory(metadata)
                stack.callback(directory.close)
                directory.claim(name, listener.location, self._instance, self._has_my_name)
                locate = directory.locate
            self._endpoints = Endpoints(self.devices, locate, named=named)
            stack.callback(self._endpoints.close)
            self._mover = Mover(self._endpoints, self._settings)
            self._closing = stack.pop_all()

    def prepare(self, peer: str, requests: Plan) -> Transfer:
        """Check a transfer, and start its clock."""
        self.regions.check_local(requests)
        deadline = time.monotonic() + self._settings.timeout + requests.nbytes * 1e-9
        return Transfer(peer, requests, deadline)

    def move(self, transfer: Transfer, notify: tuple[str, str] | None = None) -> None:
        if notify is not None and len(notify[0]) + len(notify[1]) > MAX_NOTIFY:
            raise LimitReached(f"a notification has at most {MAX_NOTIFY:,} characters")
        endpoint = self._mover.move(transfer)
        if notify is not None:
            request = {"op": "notify", "instance": endpoint.instance, "notify": notify}
            _handshake.ask(endpoint.location, request, transfer.deadline, self._trust)

    def submit(self, transfer: Transfer) -> int:
        self._endpoints.get(transfer.peer, transfer.deadline)
        return self.batches.submit(transfer.peer, lambda: self._mover.move(transfer))

    def probe(self, peer: str) -> None:
        self._endpoints.ask(peer, {"op": "probe"}, time.monotonic() + _PROBE_TIMEOUT)

    def first_address(self, peer: str) -> int:
        deadline = time.monotonic() + self._settings.timeout
        return self._endpoints.refresh(peer, deadline).first_address

    def take_notifies(self) -> list[tuple[str, str]]:
        with self._lock:
            taken, self._unread, self._unread_characters = self._unread, [], 0
        return taken

    def close(self) -> None:
        # A forked child shares the parent's name and port, which are not its to give up.
        if os.getpid() == self.pid:
            self._closing.close()

    def _open(self, name: str, default: str, options: Mapping[str, Any]) -> Device:
        options = dict(options)
        if not _settings.given(options, "fabric"):
            options["address"] = _settings.address_of_device(name, default)
            _settings.check_trust(options["address"], options)
        if not _settings.given(options, "timeout"):
            # A rail must be given up while there is still time to try another.
            options["timeout"] = min(5, self._settings.timeout / 4)
        return open_device(**options)

    def _has_my_name(self, location: Location) -> bool:
        deadline = time.monotonic() + _PROBE_TIMEOUT
        try:
            answer = _handshake.ask(location, {"op": "probe"}, deadline, self._trust)
        except Error:
            return False
        return answer.get("name") == self.name and answer.get("instance") != self._instance

    def _answer(self, request: Message) -> Message:
        me: Message = {"name": self.name, "instance": self._instance}
        match request:
            case {"op": "probe"}:
                return me
            case {"op": "describe"}:
                return (
                    me | {"devices": [each.eid for each in self.devices]} | self.regions.describe()
                )
            case {"op": "notify", "instance": instance, "notify": [str(name), str(text)]}:
                if instance != self._instance:
                    raise HandshakeFailed("it has restarted since the transfer")
                self._keep_notify(name, text)
                return me
        raise HandshakeFailed("it does not know that request")

    def _keep_notify(self, name: str, text: str) -> None:
        with self._lock:
            characters = self._unread_characters + len(name) + len(text)
            if len(self._unread) >= _MAX_UNREAD or characters > _MAX_UNREAD_CHARACTERS:
                raise LimitReached("too many notifications are unread; call get_notifies there")
            self._unread.append((name, text))
            self._unread_characters = characters
