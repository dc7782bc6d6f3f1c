"""An initialized engine: its devices, its place in the directory, and its answers to peers."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address
from typing import Any

from softub._base import Error, Timeout
from softub._coord import Message, Url
from softub._core import Device, Plan, current_stream
from softub._core import open as open_device
from softub.transfer import _directory, _handshake, _notifications, _settings
from softub.transfer._batches import Batches
from softub.transfer._calls import Route
from softub.transfer._deadlines import Deadline, Timer
from softub.transfer._endpoints import Endpoints
from softub.transfer._errors import HandshakeFailed
from softub.transfer._managed import ManagedBuffers
from softub.transfer._mover import Mover, Transfer
from softub.transfer._notifications import Inbox, Notification
from softub.transfer._regions import Regions

_PROBE_TIMEOUT = 5.0
# How long a submission looks for a new peer, to report at once one that is absent.
_SUBMIT_TIMEOUT = 0.2


class Node:
    def __init__(
        self, name: str, metadata: Url | None, devices: str, options: Mapping[str, Any]
    ) -> None:
        """With no `metadata`, peers go by its host and port."""
        self.pid = os.getpid()
        self._settings = _settings.Settings.from_environment()
        self._instance = secrets.token_hex(8)
        self.inbox = Inbox()

        named = metadata is not None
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
            self._grace = self.devices[0].timeout
            self._timer = Timer()
            stack.callback(self._timer.closed.set)
            self.batches = Batches()
            self.regions = Regions(self.devices, self.batches, self._timer)
            self.managed = ManagedBuffers(self.regions, self.batches)

            listeners = [
                stack.enter_context(closing(_handshake.listen(each, self._trust)))
                for each in self._addresses(address)
            ]
            self._locations = ["{}:{}".format(*each.location) for each in listeners]
            self.port = listeners[0].location[1]
            self.name = name if named else self._locations[0]
            for listener in listeners:
                listener.start(self._answer)

            locate = _directory.locate_directly
            if metadata is not None:
                directory = _directory.Directory(metadata)
                stack.callback(directory.close)
                directory.claim(name, self._locations, self._instance, self._has_my_name)
                locate = directory.locate
            self._endpoints = Endpoints(self.devices, locate, named=named)
            stack.callback(self._endpoints.close)
            self._mover = Mover(self._endpoints, self._settings, self._grace)
            self._closing = stack.pop_all()

    def prepare(
        self, peer: str, requests: Plan, stream_of: Callable[[int], int] = current_stream
    ) -> Transfer:
        """Check a transfer, and start its clock. `stream_of` gives a GPU's stream to follow."""
        self.regions.check_local(requests, stream_of)
        return Transfer(peer, requests, self._deadline(peer, requests))

    def move(self, transfer: Transfer, notification: Notification | None = None) -> None:
        if notification is not None:
            _notifications.check_size(notification)
        endpoint = self._mover.move(transfer)
        if notification is not None:
            transfer.deadline.renew()
            _notifications.send(endpoint, notification, transfer.deadline)

    def submit(self, transfer: Transfer) -> int:
        def run() -> None:
            transfer.deadline.renew()  # waiting its turn was no silence of the peer's
            self._mover.move(transfer)

        peer = transfer.peer
        if peer not in self._endpoints and not self.batches.has_any_for(peer):
            brief = Deadline(self._timer, peer, _SUBMIT_TIMEOUT, f"{_SUBMIT_TIMEOUT:g} s")
            try:
                brief.wait_for(self._endpoints.get, peer, brief)
            except Error:
                if brief.left() > 0:
                    raise
        return self.batches.submit(peer, transfer.requests, run)

    def probe(self, peer: str) -> None:
        deadline = Deadline(self._timer, peer, _PROBE_TIMEOUT, f"{_PROBE_TIMEOUT:g} s")
        if peer in self._endpoints:
            self._endpoints.ask(peer, {"op": "probe"}, deadline)
        else:
            self._endpoints.refresh(peer, deadline)

    def first_address(self, peer: str) -> int:
        return self._endpoints.refresh(peer, self._deadline(peer)).first_address

    def close(self) -> None:
        # A forked child shares the parent's name and port, which are not its to give up.
        if os.getpid() == self.pid:
            # A device has waited for a stopped peer. Closing the regions is what reports that.
            with suppress(Timeout):
                self._closing.close()

    def _deadline(self, peer: str, requests: Plan | None = None) -> Deadline:
        if (chosen := self._settings.timeout) is None:
            return Deadline(self._timer, peer, self._grace)
        seconds = chosen + (requests.nbytes * 1e-9 if requests else 0)
        setting = f"MC_TRANSFER_TIMEOUT ({chosen:g} s, and 1 ns a byte)"
        return Deadline(self._timer, peer, seconds, setting)

    def _open(self, name: str, default: str, options: Mapping[str, Any]) -> Device:
        options = dict(options)
        if not _settings.given(options, "fabric"):
            options["address"] = _settings.address_of_device(name, default)
            _settings.check_trust(options["address"], options)
        return open_device(**options)

    def _addresses(self, first: str) -> list[str]:
        """Where to listen. An engine that is named on loopback gives out its tickets only there."""
        hosts = [each.address.rpartition(":")[0] for each in self.devices]  # none on a fabric
        is_local = IPv4Address(first).is_loopback
        others = [host for host in hosts if host and IPv4Address(host).is_loopback == is_local]
        return list(dict.fromkeys([first, *others]))

    def _has_my_name(self, route: Route) -> bool:
        """An engine that is silent, or cut off, keeps its name for the grace."""
        route.reached = True
        deadline, answer = Deadline(self._timer, self.name, self._grace), None
        with suppress(Error):
            for timeout in deadline.tries():
                if answer := route.try_asking({"op": "probe"}, self._trust, timeout, deadline):
                    break
        other = answer.message if answer else {}
        return other.get("name") == self.name and other.get("instance") != self._instance

    def _answer(self, request: Message) -> Message:
        me: Message = {"name": self.name, "instance": self._instance, "now": time.monotonic()}
        match request:
            case {"op": "probe"}:
                return me
            case {"op": "describe"}:
                me |= {"devices": [each.eid for each in self.devices], "also": self._locations[1:]}
                return me | self.regions.describe()
            case {
                "op": "notify",
                "instance": instance,
                "notify": [str(name), str(text)],
                "id": str(its_id),
                "first": float(first),
                "until": float(until),
            } if len(its_id) <= _notifications.ID_LENGTH:
                if instance != self._instance:
                    raise HandshakeFailed("it has restarted since the transfer")
                return me | {"kept": self.inbox.keep((name, text), its_id, first, until)}
        raise HandshakeFailed("it does not know that request")
