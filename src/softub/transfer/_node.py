"""An initialized engine: its devices, its listeners and its place in the directory."""

import os
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from softub._base import Error, InvalidSetting, Timeout, is_loopback, join_address, split_address
from softub._coord import RangeServer, Url
from softub._core import Device, Plan, current_stream, listen_tcp
from softub._core import open as open_device
from softub.transfer import _directory, _handshake, _notifications, _settings
from softub.transfer._batches import Batches
from softub.transfer._calls import Route
from softub.transfer._deadlines import Deadline, Timer
from softub.transfer._endpoints import Endpoints
from softub.transfer._managed import ManagedBuffers
from softub.transfer._mover import Mover, Transfer
from softub.transfer._notifications import Inbox, Notification, Outbox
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

        named = metadata is not None
        # Peers that go by a directory learn the address from it, so there a name can be anything.
        given = _settings.given(options, "address")
        address = _settings.resolve((named and given) or name)
        self._ports = self._settings.ports or _settings.ports_in(given)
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

            server, locations = self._listen(address)
            stack.callback(server.close)
            self.name = name if named else locations[0]
            self.pinned_name = _directory.pin(locations[0], self._instance)
            self.batches = Batches()
            self.regions = Regions(self.devices, self.batches, self._timer, server)
            self.managed = ManagedBuffers(self.regions, self.batches)
            self._outbox = Outbox()
            self.inbox = Inbox(self.devices, lambda is_full: server.describe(full=is_full))
            stack.callback(self.inbox.close)
            me = {"name": self.name, "instance": self._instance, "also": locations[1:]}
            server.describe(**me, inboxes=self.inbox.tickets)
            server.start()

            locate = _directory.locate_directly
            if metadata is not None:
                directory = _directory.Directory(metadata)
                stack.callback(directory.close)
                directory.claim(name, locations, self._instance, self._has_my_name)
                locate = directory.locate
            self._endpoints = Endpoints(self.devices, locate, named=named)
            stack.callback(self._endpoints.close)
            self._mover = Mover(self.devices, self._endpoints, self._settings, self._grace)
            self._closing = stack.pop_all()

    def prepare(
        self, peer: str, requests: Plan, stream_of: Callable[[int], int] = current_stream
    ) -> Transfer:
        """Check a transfer, and start its clock. `stream_of` gives a GPU's stream to follow."""
        self.regions.check_local(requests, stream_of)
        return Transfer(peer, requests, self._deadline(peer, requests))

    def move(self, transfer: Transfer, notification: Notification | None = None) -> None:
        if notification is None:
            self._mover.move(transfer)
            return
        _notifications.check_size(notification)
        with self._outbox.stream_for(notification) as transfer.stream:
            self._mover.move(transfer)

    def start(self, transfer: Transfer, notification: Notification | None) -> Future[None]:
        if notification is not None:
            _notifications.check_size(notification)
        run, requests = partial(self._move_in_turn, transfer, notification), transfer.requests
        return self.batches.start(transfer.peer, requests, run, in_order=not requests)

    def submit(self, transfer: Transfer) -> int:
        peer = transfer.peer
        if peer not in self._endpoints and not self.batches.has_any_for(peer):
            brief = Deadline(self._timer, peer, _SUBMIT_TIMEOUT, f"{_SUBMIT_TIMEOUT:g} s")
            try:
                brief.wait_for(self._endpoints.get, peer, brief)
            except Error:
                if brief.left() > 0:
                    raise
        return self.batches.submit(peer, transfer.requests, partial(self._move_in_turn, transfer))

    def probe(self, peer: str) -> None:
        deadline = Deadline(self._timer, peer, _PROBE_TIMEOUT, f"{_PROBE_TIMEOUT:g} s")
        self._endpoints.refresh(peer, deadline)

    def first_address(self, peer: str) -> int:
        return int(self._endpoints.refresh(peer, self._deadline(peer))[1]["first"])

    def close(self) -> None:
        # A forked child shares the parent's name and port, which are not its to give up.
        if os.getpid() == self.pid:
            # A device has waited for a stopped peer. Closing the regions is what reports that.
            with suppress(Timeout):
                self._closing.close()

    def _move_in_turn(self, transfer: Transfer, notification: Notification | None = None) -> None:
        transfer.deadline.renew()  # waiting its turn was no silence of the peer's
        self.move(transfer, notification)

    def _deadline(self, peer: str, requests: Plan | None = None) -> Deadline:
        if (chosen := self._settings.timeout) is None:
            return Deadline(self._timer, peer, self._grace)
        seconds = chosen + (requests.nbytes * 1e-9 if requests else 0)
        setting = f"MC_TRANSFER_TIMEOUT ({chosen:g} s, and 1 ns a byte)"
        return Deadline(self._timer, peer, seconds, setting)

    def _open(self, name: str, default: str, options: Mapping[str, Any]) -> Device:
        options = dict(options)
        if not _settings.given(options, "fabric"):
            host = _settings.address_of_device(name, default)
            _settings.check_trust(host, options)
            ports = self._ports and "{}-{}".format(*self._ports)
            options["address"] = join_address(host, ports) if ports else host
        return open_device(**options)

    def _listen(self, first: str) -> tuple[RangeServer, list[str]]:
        """Also returns where peers find it. One that is named on loopback listens only there."""
        # A device on a managed fabric has no host.
        hosts = [host for host, port in (split_address(d.address) for d in self.devices) if port]
        known_as = first
        if first in _settings.WILDCARDS:
            known_as = next((host for host in hosts if first == "::" or ":" not in host), "")
            if not known_as:
                raise InvalidSetting(f"it has no device on {first}; give one address of this host")
        others = (host for host in hosts if is_loopback(host) == is_loopback(known_as))
        # The address that it listens on, by the one that peers use.
        addresses = {host: host for host in (known_as, *others)} | {known_as: first}
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(listen_tcp(each, self._ports, backlog=1024))
                for each in addresses.values()
            ]
            ports = [listener.getsockname()[1] for listener in listeners]
            self.port: int = ports[0]
            locations = list(map(join_address, addresses, ports))
            return _handshake.serve(listeners, self._trust), locations

    def _has_my_name(self, route: Route) -> bool:
        """An engine that is silent, or cut off, keeps its name for the grace."""
        route.reached = True
        deadline, answer = Deadline(self._timer, self.name, self._grace), None
        with suppress(Error):
            for timeout in deadline.tries():
                if answer := route.try_asking((), self._trust, timeout, deadline):
                    break
        other = answer.message if answer else {}
        return other.get("name") == self.name and other.get("instance") != self._instance
